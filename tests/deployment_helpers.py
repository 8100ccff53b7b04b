"""Runs a deployment as Prefect's runner does, but in this process."""

from prefect import get_client
from prefect.flow_engine import run_flow
from prefect.schedules import Cron
from prefect.states import Scheduled
from prefect.types.entrypoint import EntrypointType

from foldproof.deployments.local import connect_to_server
from foldproof.tasks.logs import flush_logs


def run_deployed(flow, project, server, due=None, queued=(), **parameters):
    """Run a deployment of `flow` that is scheduled for `due` (default: now), and return its final state.

    A further run is created for each time in `queued`, and stays scheduled.
    """
    with connect_to_server(server), get_client(sync_client=True) as client:
        deployment = flow.to_deployment(
            project.directory.parent.name,
            schedules=[Cron("0 2 * * *")],
            parameters={"config": str(project.config), **parameters},
            entrypoint_type=EntrypointType.MODULE_PATH,
            enforce_parameter_schema=False,
        ).apply()
        run = client.create_flow_run_from_deployment(deployment, state=Scheduled(scheduled_time=due))
        for time in queued:
            client.create_flow_run_from_deployment(deployment, state=Scheduled(scheduled_time=time))
        state = run_flow(flow, run, run.parameters, return_type="state")
        client.delete_deployment(deployment)
        flush_logs()
    return state
