# Deployments for a Prefect server and work pool of your own. docs/operations.md has the steps.
#
#   FOLDPROOF_NAME      the config's name
#   FOLDPROOF_CONFIG    the config's absolute path on the workers
#   FOLDPROOF_POOL      the work pool
#
# The workers need foldproof installed, and a signing key that the archive has authorized.
# Set the crons and the time zone below; the config's [schedule] crons apply to `foldproof serve` only.
name: foldproof

# The flows are installed, so there is no code to fetch.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: .

definitions:
  shared: &shared
    name: "{{ $FOLDPROOF_NAME }}"
    parameters:
      config: "{{ $FOLDPROOF_CONFIG }}"
    enforce_parameter_schema: false
    work_pool:
      name: "{{ $FOLDPROOF_POOL }}"

deployments:
  - <<: *shared
    entrypoint: foldproof.flows.nightly.nightly
    schedules:
      - cron: "0 2 * * *"
        timezone: UTC
  - <<: *shared
    entrypoint: foldproof.flows.upkeep.verify
    schedules:
      - cron: "0 5 * * 0"
        timezone: UTC
  - <<: *shared
    entrypoint: foldproof.flows.nightly.ingest
  - <<: *shared
    entrypoint: foldproof.flows.backfill.backfill
    parameters: {config: "{{ $FOLDPROOF_CONFIG }}", first: "", last: ""}
  - <<: *shared
    entrypoint: foldproof.flows.upkeep.promote
    parameters: {config: "{{ $FOLDPROOF_CONFIG }}", reason: ""}
  - <<: *shared
    entrypoint: foldproof.flows.upkeep.rollback
