from oarlock.kernels.cuda.runtime.compiler import Compiler, Variant


def test_a_kernel_is_compiled_once_and_a_cache_that_cannot_be_written_stops_nothing(tmp_path, monkeypatch):
    results = iter([b"first", b"second", b"third"])
    monkeypatch.setattr(Compiler, "_compile", lambda *_: next(results))
    variant = Variant("embed", ())
    assert [Compiler("sm_90a", tmp_path).cubin(variant) for _ in range(2)] == [b"first"] * 2
    [file] = tmp_path.iterdir()
    assert [Compiler("sm_90a", file / "below").cubin(variant) for _ in range(2)] == [b"second", b"third"]
