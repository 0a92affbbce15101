from sample_plugins import RowSums

from ferrule.ir.target import Target
from ferrule.ops import NonZeroPlugin
from ferrule.plugins.compiling import variant_cache


def test_only_built_ins_are_remembered_and_only_for_these_sources(tmp_path, monkeypatch):
    target, calls = Target("cuda", "sm_80"), []

    def fetch(creator):
        definition = creator._definition
        key = next(definition.variant_keys(target))
        variant = definition.compile(key, target)
        found = variant_cache.remembered(
            definition.interface.cls, key, target, lambda: calls.append(creator) or variant
        )
        assert found == variant

    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path))
    fetch(NonZeroPlugin)
    calls.clear()
    for creator in (NonZeroPlugin, RowSums, RowSums):
        fetch(creator)
    assert calls == [RowSums, RowSums]
    monkeypatch.setattr(variant_cache, "_package_digest", lambda: "edited")
    fetch(NonZeroPlugin)
    assert calls[-1] is NonZeroPlugin
