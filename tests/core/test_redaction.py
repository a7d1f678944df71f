import pytest

from vlmfarm_core.redaction import redact


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at redis://:p@ss@host:6379/0", "at redis://:[hidden]@host:6379/0"),
        ("GET /a?X-Amz-Signature=abc&b=1", "GET /a?X-Amz-Signature=[hidden]&b=1"),
        ("It needs Authorization: Bearer TOKEN.", "It needs Authorization: Bearer TOKEN."),
        ("bearer TOKEN.x1", "bearer [hidden]"),
        ("{'Authorization': 'Bearer abc.def'}", "{'Authorization': 'Bearer [hidden]'}"),
        (f"with hf_{'a1' * 17}.", "with [hidden]."),
        ("hf_hub_download from http://host:8000/a@b", "hf_hub_download from http://host:8000/a@b"),
    ],
)
def test_secrets_are_hidden_and_other_text_is_kept(text, shown):
    assert redact(text) == shown
