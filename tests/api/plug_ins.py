"""Stand in for a package that registers a target."""

from types import SimpleNamespace

from snn_deploy.plugins import registry


def install(monkeypatch, **kinds):
    """Each class becomes the target of that name, beside the installed ones or in place of one."""
    real = registry._installed
    added = {name: SimpleNamespace(load=lambda kind=kind: kind) for name, kind in kinds.items()}
    monkeypatch.setattr(
        registry, "_installed", lambda group: real(group) | (added if group == registry.TARGETS else {})
    )
