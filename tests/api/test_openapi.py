import re
import subprocess
import sys
from pathlib import Path

from tests.support.farm import Farm


def test_schemathesis_finds_no_server_error_and_no_undocumented_answer(tmp_path, postgres):
    # Offline, so that the names it makes up never reach the hub.
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    with Farm(tmp_path, database_url=postgres.new_database(), environment=offline) as farm:
        job_id = farm.wait(farm.submit())["id"]
        (tmp_path / "schemathesis.toml").write_text(
            f'[[operations]]\ninclude-method = "GET"\nparameters = {{ job_id = "{job_id}" }}\n'
        )
        checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
        result = subprocess.run(
            [
                *(Path(sys.executable).with_name("schemathesis"), "run", f"{farm.url}/openapi.json", "--no-color"),
                *(f"--checks={checks}", "--phases=coverage,fuzzing", "--max-examples=10", "--seed=1"),
                "--suppress-health-check=all",
            ],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )

    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.search(r"(\d+) generated", result.stdout)[1]) > 500
    assert "Traceback" not in farm.log()
