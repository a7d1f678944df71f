"""Teams and their quotas, held results, and what is known of each upload. It only adds, so older processes run on."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    teams = op.create_table(
        "teams",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("max_queued_jobs", sa.BigInteger()),
        sa.Column("max_stored_bytes", sa.BigInteger()),
        sa.Column("last_turn_at", sa.DateTime(timezone=True)),
        sa.PrimaryKeyConstraint("name", name="pk_teams"),
    )
    op.bulk_insert(teams, [{"name": ""}])
    for table in ("jobs", "results", "models", "tokens", "upload_owners"):
        op.add_column(table, sa.Column("team", sa.Text(), nullable=False, server_default=""))
    op.add_column("jobs", sa.Column("held", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.create_index("ix_jobs_team_id", "jobs", ["team", "id"])
    op.create_index("ix_jobs_turn", "jobs", ["status", "team", sa.desc("priority"), "id"])
    op.create_index("ix_jobs_finished_at", "jobs", ["finished_at"])
    op.create_index("ix_results_team_size", "results", ["team", "size"])
    for column in (
        sa.Column("name", sa.Text()),
        sa.Column("size", sa.BigInteger()),
        sa.Column("rows", sa.BigInteger()),
        sa.Column("parts", sa.JSON(none_as_null=True)),
        sa.Column("arriving", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.Column("created_at", sa.DateTime(timezone=True)),
        sa.Column("used_at", sa.DateTime(timezone=True)),
    ):
        op.add_column("upload_owners", column)
    op.execute("UPDATE upload_owners SET created_at = CURRENT_TIMESTAMP, used_at = CURRENT_TIMESTAMP")
