"""The app folder for `monailabel start_server --app`. See docs/labelling.md."""

from hma_monai.labelling.hosted import HostedApp  # noqa: F401
