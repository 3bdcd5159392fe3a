"""Run the workloads and print the tables. `scripts/benchmark` installs the other gateways and calls this."""

import argparse
import sys
import tempfile
import time

import aiohttp
import uvloop

from benchmarks.cost.bench import GATEWAYS, KIMI, CostBenchmark
from benchmarks.cost.client import BenchmarkClient
from benchmarks.cost.processes import EngineProcess
from benchmarks.cost.report import print_report, save_plot
from benchmarks.cost.workloads import WORKLOADS
from tests.support.checkpoints import get_checkpoint_directory
from tests.support.data import DATA


async def run_workloads(arguments):
    # Idle connections are dropped before the 5 s after which vllm-rs and LiteLLM close them.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=3)
    async with aiohttp.ClientSession(connector=connector) as session:
        with (
            EngineProcess(get_checkpoint_directory(KIMI)) as engine,
            tempfile.TemporaryDirectory() as temporary_directory,
        ):
            client = BenchmarkClient(session, engine)
            await client.wait_until_ready(engine, client.update_script)
            bench = CostBenchmark(client, engine, arguments, temporary_directory)
            for name in arguments.only:
                start = time.perf_counter()
                await WORKLOADS[name](bench)
                print(f"{name} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
    return bench.samples


parser = argparse.ArgumentParser(prog="scripts/benchmark")
parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="run these workloads")
parser.add_argument(
    "--gateways", nargs="+", choices=GATEWAYS, default=GATEWAYS, help="NAME/1 has one thread a runtime"
)
parser.add_argument("--rounds", type=int, default=3, help="each figure is a median of this many (3)")
parser.add_argument("--litellm", metavar="PROGRAM", default="litellm", help="LiteLLM's proxy")
parser.add_argument("--plot", metavar="PNG", help="draw the main figures")
arguments = parser.parse_args()
if not (DATA / "checkpoints" / KIMI).is_dir():
    parser.error(f"checkpoints/{KIMI} is missing: set TURNWRIGHT_TEST_DATA to the directory that contains it")
samples = uvloop.run(run_workloads(arguments))
print_report(samples)
if arguments.plot:
    save_plot(samples, arguments.plot)
