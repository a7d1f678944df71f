from tests.support.inputs import encoded, noise, write_files


def test_a_team_from_its_first_token_to_deleting_its_data(connected, farm, monkeypatch, tmp_path):
    def as_operator(*arguments):
        return connected(*arguments, "--data-dir", farm.data_dir)

    assert [as_operator("token", "create", "ann", "--team", team).code for team in ("", "Red Team")] == [2, 2]
    assert as_operator("team", "set", "red", "--max-queued-jobs", "5").code == 2
    monkeypatch.setenv("VLMFARM_TOKEN", as_operator("token", "create", "ann", "--team", "red").out.strip())
    assert as_operator("team", "set", "red", "--max-queued-jobs", "5", "--max-stored-bytes", "1GB").code == 0
    assert as_operator("team", "set", "red", "--max-stored-bytes", "lots").code == 2
    assert as_operator("team", "set", "red", "--max-queued-jobs", "none").code == 0
    photos = write_files(tmp_path / "photos", {"a.png": encoded(noise(1))})

    job = connected("submit", farm.model(), "--dataset", photos, "--hold", "--wait", "--json").json()

    assert (job["team"], job["held"]) == ("red", True)
    assert f"vlmfarm release {job['id']}" in connected("show", job["id"]).out
    assert connected("release", job["id"], "--json").json()["held"] is False
    [upload] = connected("uploads", "--json").json()
    assert upload["id"] in connected("uploads").out
    [usage] = as_operator("team", "list", "--json").json()
    assert (usage["max_queued_jobs"], usage["stored_bytes"]) == (None, upload["size"] + job["result"]["size"])
    assert [connected("delete", it["id"]).code for it in (upload, job)] == [0, 0]
    assert "0 bytes of 1.0 GB" in as_operator("team", "list").out
