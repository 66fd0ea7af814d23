"""What the options before the subcommand say. Commands get it with `@click.pass_obj`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from registry.container import RegistryContainer


class Invocation:
    """The configuration that one run of the command works with."""

    def __init__(self, config_file: str | None, profiles: tuple[str, ...]) -> None:
        self.config_file = config_file
        self.profiles = profiles
        self._containers: list[RegistryContainer] = []

    def container(self, **options: Any) -> RegistryContainer:
        """A new container, closed when the command ends. `options` are those of `create_container`."""
        from registry.container import create_container

        container = create_container(self.config_file, profiles=self.profiles, **options)
        # Built now, so that a bad `state` is reported once, and not again on closing.
        container.store()
        self._containers.append(container)
        return container

    def close(self) -> None:
        while self._containers:
            self._containers.pop().release()
