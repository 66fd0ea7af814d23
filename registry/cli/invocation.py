"""What the options before the subcommand say. Commands get it with `@click.pass_obj`."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from registry.container import RegistryContainer


class Invocation:
    """The configuration that one run of the command works with."""

    def __init__(self, config_file: str | None, profiles: tuple[str, ...]) -> None:
        self.config_file = config_file
        self.profiles = profiles
        self._container: RegistryContainer | None = None

    def container(self) -> RegistryContainer:
        """The container, built on first use and closed when the command ends."""
        from registry.container import create_container

        if self._container is None:
            container = create_container(self.config_file, profiles=self.profiles)
            # Built now, so that a bad `state` is reported once, and not again on closing.
            container.store()
            self._container = container
        return self._container

    def container_of_an_application(self) -> RegistryContainer:
        """The container, with a warning if it has no file: its state is then probably the wrong one."""
        from registry.cli import terminal

        container = self.container()
        if container.registry().snapshot().configuration.file is None:
            terminal.note(
                f"There is no configuration file here, so this uses {container.store()}. "
                "For an application's state, give its file with --config.",
                "yellow",
            )
        return container

    def close(self) -> None:
        if self._container:
            self._container.release()
