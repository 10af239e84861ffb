"""The app as `monailabel start_server` runs it. It is built before the server listens, so a refusal serves nothing."""

import os
from contextlib import ExitStack

from monailabel.interfaces.app import MONAILabelApp
from monailabel.main import Main

from ..core.errors import InputError
from .app import LabellingApp
from .guards import TOKEN_VARIABLE, Access, is_loopback
from .loop import loop_settings, open_loop
from .server import announce, load_monai_label, take_over


class HostedApp(LabellingApp, MONAILabelApp):  # MONAI Label looks for a class with this direct base
    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        """`conf` holds the options of `hma-monai label`, but for the studies, the host and the port."""
        command = Main().args_parser().parse_known_args()[0]  # MONAI Label does not tell an app its host
        keys, token = dict(conf), os.environ.get(TOKEN_VARIABLE)
        if not token and not is_loopback(command.host):
            raise InputError(f"{command.host} is open to the network. Add --host 127.0.0.1, or set {TOKEN_VARIABLE}.")
        if (command.workers or 1) > 1:
            raise InputError("The labels have one writer. Leave out --workers.")
        if "model" not in keys:
            raise InputError("Name the classifier: add --conf model FOLDER.")
        access = Access.parse({"host": command.host, "token": token, "max_upload_mb": keys.pop("max_upload_mb", None)})
        self._held = ExitStack()  # for as long as the process lives
        api, loop = load_monai_label(), self._held.enter_context(open_loop(loop_settings(studies, keys)))
        super().__init__(loop)
        take_over(api, self, access)
        announce(loop, command.host, command.port, "https" if command.ssl_certfile else "http")
