# wbc-agent's configuration. Every key is optional; docs/configuration.md lists them all.
# After a change: sudo wbc-agent doctor && sudo systemctl restart wbc-agent

site: lab
#station: bench-1  # the host name, if absent

# With no broker, the agent runs its own, which only this machine can reach.
#broker: mqtts://broker.example.org:8883
mqtt:
  # The password goes in /etc/wbc-agent/mqtt-password, which only root can read.
  #username: bench-1
  #ca_file: /etc/wbc-agent/ca.pem
  # Add review once the broker lets only the dashboard write to this station's command topic.
  #commands: [replay, complete_case, review]

# Estimated from red cells, if absent.
#um_per_px: 0.1

inference:
  # auto: the GPU, or the CPU if the GPU fails. tensorrt: never the CPU. cpu: never the GPU.
  backend: auto

cases:
  target_count: 200
