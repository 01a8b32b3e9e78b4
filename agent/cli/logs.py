"""The log of the commands that keep running."""


def log_to_stderr() -> None:
    import logging

    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("agent").setLevel(logging.INFO)
