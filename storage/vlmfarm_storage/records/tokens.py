"""API tokens. They are random enough that one SHA-256 is all the hashing they need."""

import hashlib
import re
import secrets
from collections.abc import Collection
from typing import get_args

from sqlalchemy import select

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.jobs import Scope, Token
from vlmfarm_storage.clock import now
from vlmfarm_storage.database import Database
from vlmfarm_storage.records.teams import lock_team
from vlmfarm_storage.tables import TokenRow


def create_token(database: Database, name: str, scope: Scope, team: str = "") -> str:
    """Gives the secret, which is stored nowhere."""
    if not re.fullmatch(r"[\w.@-]{1,100}", name):
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, "A token's name is up to 100 letters, digits and . @ - _.")
    if scope not in get_args(Scope):
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, f"A scope is one of {', '.join(get_args(Scope))}.")
    secret = f"vlmf_{secrets.token_hex(24)}"
    with database.write() as session:
        if (earlier := session.get(TokenRow, name)) and earlier.revoked_at is None:
            raise VlmfarmError(ErrorCode.CONFLICT, f"A token named {name} exists. Revoke it, or pick another name.")
        lock_team(session, team)
        token = TokenRow(name=name, digest=_digest(secret), scope=scope, team=team, created_at=now(), revoked_at=None)
        session.merge(token)
    return secret


def revoke_token(database: Database, name: str) -> None:
    with database.write() as session:
        if (token := session.get(TokenRow, name)) is None:
            raise VlmfarmError(ErrorCode.NOT_FOUND, f"There is no token named {name}.")
        token.revoked_at = token.revoked_at or now()


def list_tokens(database: Database) -> list[Token]:
    """Revoked ones too."""
    with database.read() as session:
        rows = session.scalars(select(TokenRow).order_by(TokenRow.name))
        return [Token.model_validate(row, from_attributes=True) for row in rows]


def any_token(database: Database) -> bool:
    with database.read() as session:
        return session.scalar(select(TokenRow.name).limit(1)) is not None


def find_token(database: Database, secret: str) -> TokenRow | None:
    with database.read() as session:
        return session.scalar(select(TokenRow).filter_by(digest=_digest(secret), revoked_at=None))


def still_valid(database: Database, secrets: Collection[str]) -> set[str]:
    by_digest = {_digest(secret): secret for secret in secrets}
    with database.read() as session:
        valid = select(TokenRow.digest).where(TokenRow.digest.in_(by_digest), TokenRow.revoked_at.is_(None))
        return {by_digest[digest] for digest in session.scalars(valid)}


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
