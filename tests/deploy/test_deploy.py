"""There is no container engine here, so the commands and settings in deploy/ run as plain processes, on loopback."""

import json
import os
import re
import subprocess
import sys
import tomllib
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest
import yaml
from sqlalchemy import text

from tests.support.farm import QUICK_ENGINE, QuickModel
from tests.support.programs import program_or_skip
from tests.support.services import SeaweedFS, free_port, wait_until
from vlmfarm import Client
from vlmfarm_core.settings import Settings
from vlmfarm_storage.database import Database
from vlmfarm_storage.records import workers

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/vlmfarm"
TOKEN = "an-admin-token-for-tests"
SECRETS = {"POSTGRES_PASSWORD": "database-password", "S3_SECRET_KEY": "an-s3-secret", "VLMFARM_ADMIN_TOKEN": TOKEN}


def compose(secrets):
    program = program_or_skip("docker-compose", "docker-compose")
    command = [program, "-f", ROOT / "deploy/compose.yaml", "--env-file", os.devnull, "config", "--format", "json"]
    return subprocess.run(command, env=secrets, capture_output=True, text=True)


def helm(*arguments):
    result = subprocess.run([program_or_skip("kubernetes-helm", "helm"), *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def render(*values):
    documents = yaml.safe_load_all(helm("template", "vlmfarm", CHART, *(f"--set={value}" for value in values)))
    return {f"{it['kind']}/{it['metadata']['name'].removeprefix('vlmfarm-')}": it for it in documents if it}


def pod(workload):
    return workload["spec"]["template"]["spec"]


def replaced(value, replacements):
    for old, new in replacements.items():
        value = value.replace(old, str(new))
    return value


@pytest.fixture
def start(tmp_path):
    """Starts a container's command with its variables and no others, but for a data folder and the quick engine."""
    with ExitStack() as stack:

        def start(command, variables):
            known = {f"VLMFARM_{name.upper()}" for name in Settings.model_fields}
            assert {name for name in variables if name.startswith("VLMFARM_")} <= known
            own = {"VLMFARM_DATA_DIR": str(tmp_path / "data"), "VLMFARM_ENGINE_COMMAND": json.dumps(QUICK_ENGINE)}
            process = stack.enter_context(subprocess.Popen([sys.executable, *command], env=variables | own))
            stack.callback(process.kill)
            return process

        yield start


def answers(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success


def assert_serves_a_job(url, model, folder):
    assert httpx.get(f"{url}/jobs", trust_env=False).status_code == 401
    with Client(url, TOKEN) as client:
        job = client.wait(client.submit(model.folder), timeout=180)
        assert job.status == "succeeded", job.error
        assert job.result.uri.startswith("s3://")
        assert client.pull(job, folder).quality.kl == 0.04
        return client.workers()


class ComposedSeaweedFS(SeaweedFS):
    def __init__(self, service):
        super().__init__(program_or_skip("seaweedfs", "weed"))
        self.service, self.account = service, {"env": service["environment"]}

    def command(self):
        flags = [replaced(flag, {"0.0.0.0": "127.0.0.1", "/data": self.folder}) for flag in self.service["command"]]
        local = [flag for flag in super().command()[1:] if re.search(r"\.port|Socket|minFreeSpace", flag)]
        return [self.program, f"-logdir={self.folder}", *flags, *local]

    def ping(self):
        assert answers(self.service["healthcheck"]["test"][-1].replace("8333", str(self.port)))


def test_the_compose_files_commands_and_settings_make_a_farm(start, postgres, valkey, tmp_path):
    services = json.loads(compose(SECRETS).stdout)["services"]
    model, port = QuickModel(tmp_path / "sources"), free_port()
    with ComposedSeaweedFS(services["seaweedfs"]) as s3:
        here = {
            "postgres:5432/vlmfarm": postgres.new_database().partition("@")[2],
            "redis://valkey:6379/0": valkey.new_database(),
            "seaweedfs:8333": f"127.0.0.1:{s3.port}",
            "127.0.0.1:8333": f"127.0.0.1:{s3.port}",
            "s3://vlmfarm/sources": tmp_path / "sources",  # the quick engine reads only folders
        }

        def up(name, command=None):
            service = services[name]
            command = command or [*(service.get("entrypoint") or ["python", "-m", "vlmfarm"]), *service["command"]]
            return start(
                [replaced(word, {"0.0.0.0": "127.0.0.1", "8000": port}) for word in command[1:]],
                {name: replaced(value, here) for name, value in service["environment"].items()},
            )

        # Compose runs these again at every `up`.
        assert [up(name).wait() for name in ("migrate", "bucket", "bucket")] == [0, 0, 0]
        processes = [up("api"), up("worker")]
        wait_until(lambda: answers(f"http://127.0.0.1:{port}/healthz"), "the API")
        assert up("api", services["api"]["healthcheck"]["test"][1:]).wait() == 0
        assert_serves_a_job(f"http://127.0.0.1:{port}", model, tmp_path / "bundle")
        assert httpx.get(f"http://127.0.0.1:{s3.port}/vlmfarm", trust_env=False).status_code == 403
        for process in processes:
            process.terminate()
        assert [process.wait(60) for process in processes] == [0, 0]


def test_compose_has_no_default_secret_and_publishes_only_on_loopback():
    for missing in SECRETS:
        result = compose({name: value for name, value in SECRETS.items() if name != missing})
        assert result.returncode != 0
        assert missing in result.stderr

    services = json.loads(compose(SECRETS).stdout)["services"].values()
    assert {port["host_ip"] for service in services for port in service.get("ports", [])} == {"127.0.0.1"}


def test_compose_builds_each_image_once():
    services = json.loads(compose(SECRETS).stdout)["services"].values()
    assert sorted(it["image"].partition(":")[0] for it in services if "build" in it) == [
        "vlmfarm-api",
        "vlmfarm-worker",
    ]


def test_the_charts_commands_and_settings_make_a_farm(start, postgres, valkey, seaweedfs, tmp_path):
    model, port = QuickModel(tmp_path / "sources"), free_port()
    chart = render(
        f"sourceRoots[0]={tmp_path}/sources",
        "env.VLMFARM_MAX_QUEUED_JOBS=20000000",
        "worker.autoscaling.enabled=true",
        "worker.scratchSize=1Gi",
    )
    secret = seaweedfs.environment | {
        "VLMFARM_DATABASE_URL": postgres.new_database(),
        "VLMFARM_BROKER_URL": valkey.new_database(),
        "VLMFARM_STORE_URL": seaweedfs.new_prefix(),
        "VLMFARM_ADMIN_TOKEN": TOKEN,
    }

    def value_of(variable):
        match variable.get("valueFrom"):
            case {"secretKeyRef": {"key": key}}:
                return secret[key]
            case {"resourceFieldRef": {"resource": "limits.memory"}}:
                return str(64 * 2**30)
        return variable["value"]

    def up(name):
        [container] = pod(chart[name])["containers"]
        assert container["envFrom"] == [{"secretRef": {"name": "vlmfarm"}}]
        words = [replaced(word, {"0.0.0.0": "127.0.0.1", "8000": port}) for word in container["args"]]
        return start(["-m", "vlmfarm", *words], secret | {it["name"]: value_of(it) for it in container["env"]})

    assert up("Job/migrate").wait() == 0
    up("Deployment/api")
    url, [api] = f"http://127.0.0.1:{port}", pod(chart["Deployment/api"])["containers"]
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        wait_until(lambda: answers(url + api[probe]["httpGet"]["path"]), probe)  # noqa: B023

    [trigger] = chart["ScaledObject/worker"]["spec"]["triggers"]
    database = Database(secret[trigger["metadata"]["connectionFromEnv"]])
    with Client(url, TOKEN) as client, database.read() as session:
        client.cancel(client.submit(model.folder))
        client.submit(model.folder)
        assert session.scalar(text(trigger["metadata"]["query"])) == 1
        session.execute(text("UPDATE jobs SET status = 'running' WHERE status = 'queued'"))
        facts = {"host": "h", "cpu": "c", "instruction_sets": [], "cores": 1, "memory": 0, "disk": 0, "slots": 1}
        for name in "abc":
            workers.report(database, name, 60, **facts)
        assert session.scalar(text(trigger["metadata"]["query"])) == 3  # so that no busy worker is removed
        for name in "abc":
            workers.forget(database, name)
    database.engine.dispose()

    up("Deployment/worker")
    [worker] = assert_serves_a_job(url, model, tmp_path / "bundle")
    assert (worker.memory, worker.disk) == (64 * 2**30, 2**30)


def test_the_chart_lints_and_takes_its_values():
    helm("lint", "--strict", CHART)
    chart = render("worker.nodeSelector.cpu=xeon", "worker.drainSeconds=45", "image.registry=example.test/ml")
    worker = pod(chart["Deployment/worker"])

    assert chart.keys() == {"Deployment/api", "Deployment/worker", "Service/api", "Job/migrate"}
    assert (worker["nodeSelector"]["cpu"], worker["terminationGracePeriodSeconds"]) == ("xeon", 45)
    assert worker["containers"][0]["image"].startswith("example.test/ml/vlmfarm-worker:")
    for name in ("Deployment/api", "Deployment/worker", "Job/migrate"):
        labels = chart[name]["spec"]["template"]["metadata"]["labels"]
        assert (chart["Service/api"]["spec"]["selector"].items() <= labels.items()) == (name == "Deployment/api")
        assert pod(chart[name])["securityContext"]["runAsNonRoot"]


def test_the_images_agree_with_the_package_the_compose_file_and_the_chart():
    package = tomllib.loads((ROOT / "pyproject.toml").read_text())
    dockerfile = (ROOT / "deploy/Dockerfile").read_text()
    services, chart = json.loads(compose(SECRETS).stdout)["services"], render()
    copied = re.findall(r"^!(.+)", (ROOT / "deploy/Dockerfile.dockerignore").read_text(), re.MULTILINE)

    assert {Path(it).parts[0] for it in package["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]} <= {*copied}
    for part in ("api", "worker"):
        command = json.loads(
            re.search(rf"FROM runtime AS {part}\n.*?^CMD (.*?)$", dockerfile, re.DOTALL | re.MULTILINE)[1]
        )
        [container] = pod(chart[f"Deployment/{part}"])["containers"]
        assert f'".[{part}]"' in dockerfile
        assert part in package["project"]["optional-dependencies"]
        assert command == services[part]["command"] == container["args"]
        assert services[part]["image"] == container["image"] == f"vlmfarm-{part}:{package['project']['version']}"
