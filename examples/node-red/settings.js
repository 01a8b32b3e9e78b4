// Runs the flow with no editor, so that Node-RED listens on no port.
module.exports = {
  httpAdminRoot: false,
  httpNodeRoot: false,
  credentialSecret: false,
  telemetry: { enabled: false },
  contextStorage: { default: { module: "localfilesystem" } },
};
