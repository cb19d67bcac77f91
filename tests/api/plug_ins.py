"""Stand in for a package that registers a target."""

from types import SimpleNamespace

from snn_deploy.plugins import registry


def install(monkeypatch, **kinds):
    """Each class becomes the target of that name, beside the installed ones or in place of one."""
    real = registry.entry_points
    added = [SimpleNamespace(name=name, load=lambda kind=kind: kind) for name, kind in kinds.items()]
    monkeypatch.setattr(
        registry, "entry_points", lambda group: [*real(group=group), *added * (group == registry.TARGETS)]
    )
