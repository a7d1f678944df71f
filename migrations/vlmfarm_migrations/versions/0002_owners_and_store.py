"""Uploads get owners, the farm knows its store, feed entries keep their job's names, and deliveries outlive jobs."""

import re

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "store",
        sa.Column("number", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("uri", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("number", name="pk_store"),
    )
    op.add_column("models", sa.Column("names", sa.JSON(none_as_null=True), nullable=True))
    with op.batch_alter_table("deliveries") as deliveries:
        deliveries.drop_constraint("fk_deliveries_job_id", type_="foreignkey")
    owners = op.create_table(
        "upload_owners",
        sa.Column("upload", sa.Text(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("upload", "owner", name="pk_upload_owners"),
    )
    op.bulk_insert(owners, [{"upload": upload, "owner": owner} for upload, owner in sorted(_uses())])


def _uses() -> set[tuple[str, str]]:
    """Schema 0001 does not say who sent an upload, so it goes to each token whose job named it."""
    jobs = sa.table("jobs", sa.column("submitted_by", sa.Text), sa.column("spec", sa.JSON))
    query = sa.select(jobs).where(jobs.c.submitted_by.is_not(None), sa.cast(jobs.c.spec, sa.Text).contains("ds_"))
    return {
        (name, owner)
        for owner, spec in op.get_bind().execute(query)
        for section in ("quantization", "quality")
        if re.fullmatch(r"ds_[0-9a-f]{32}", name := spec.get(section, {}).get("dataset") or "")
    }
