"""The tables of an SQLite store, and how those of an earlier format become them."""

import sqlite3

from tokenway.core.errors import SetupError
from tokenway.store.base import VERSION, Totals, check_version

AMOUNTS = ", ".join(Totals._fields)
_APPLICATION_ID = int.from_bytes(b"tkwy")
_ADD_SIZE = """
    INSERT INTO shares VALUES (new.collection, new.used IS NOT NULL, new.owner, new.size)
        ON CONFLICT (collection, is_spare, owner) DO UPDATE SET size = size + new.size;
    INSERT INTO sizes VALUES (new.collection, new.used IS NOT NULL, new.size)
        ON CONFLICT (collection, is_spare) DO UPDATE SET size = size + new.size;
"""
_ITS_KIND = "collection = old.collection AND is_spare = (old.used IS NOT NULL)"
_TAKE_SIZE = f"""
    UPDATE shares SET size = size - old.size WHERE {_ITS_KIND} AND owner = old.owner;
    DELETE FROM shares WHERE {_ITS_KIND} AND size = 0;
    UPDATE sizes SET size = size - old.size WHERE {_ITS_KIND};
"""
_SCHEMA = {
    "TABLE counters": "(name TEXT PRIMARY KEY, value INTEGER, end REAL) WITHOUT ROWID",
    "TABLE holds": "(process PRIMARY KEY, amounts, end) WITHOUT ROWID",
    "TABLE totals": f"(key, model, second, {AMOUNTS}, PRIMARY KEY (key, model)) WITHOUT ROWID",
    # The totals as they were at `second`, the last change in a slot of `step` seconds.
    "TABLE history": f"""(key, model, step, slot, second, {AMOUNTS},
        PRIMARY KEY (key, model, step, slot)) WITHOUT ROWID""",
    # `used` is when a spare record was last written or renewed. It is null for any other.
    "TABLE records": "(id INTEGER PRIMARY KEY, collection, owner, name, parent, size, end, used)",
    "UNIQUE INDEX records_by_name": "ON records (collection, owner, name)",
    "INDEX records_by_use": "ON records (collection, owner, used) WHERE used IS NOT NULL",
    "INDEX records_by_end": "ON records (end)",
    "INDEX records_of_collection_by_end": "ON records (collection, end)",
    "INDEX records_in_order": "ON records (collection, id)",
    "INDEX records_of_owner_in_order": "ON records (collection, owner, id)",
    # The parts have a table of their own, so that renewing a record does not rewrite them.
    "TABLE record_parts": "(record INTEGER, name, data, PRIMARY KEY (record, name))",
    "TABLE shares": """(collection, is_spare, owner, size,
        PRIMARY KEY (collection, is_spare, owner)) WITHOUT ROWID""",
    "INDEX shares_by_size": "ON shares (collection, is_spare, size)",
    "TABLE sizes": "(collection, is_spare, size, PRIMARY KEY (collection, is_spare)) WITHOUT ROWID",
    "TRIGGER record_added": f"AFTER INSERT ON records BEGIN {_ADD_SIZE} END",
    "TRIGGER record_resized": f"AFTER UPDATE OF size ON records BEGIN {_TAKE_SIZE} {_ADD_SIZE} END",
    "TRIGGER record_removed": f"""AFTER DELETE ON records BEGIN
        DELETE FROM record_parts WHERE record = old.id; {_TAKE_SIZE}
    END""",
}
_FROM_FORMAT_1 = (
    *(f"DROP TRIGGER record_{event}" for event in ("added", "resized", "removed")),
    "DROP TABLE owners",
    "DROP TABLE collections",
    "DROP INDEX records_by_owner",
    "ALTER TABLE records ADD COLUMN used",
    # Spare are the caches, and what --record all logged and nobody has annotated. They keep their
    # order, and come before all that is used from now on.
    f"""UPDATE records SET used = -1 / end WHERE collection NOT IN ('responses', 'sessions')
        OR collection = 'sessions' AND name GLOB 'conv_{"[0-9a-f]" * 24}'
        AND NOT EXISTS (SELECT 1 FROM record_parts WHERE record = records.id AND name = 'notes')""",
)
_SUM_SIZES = (
    """INSERT INTO shares SELECT collection, used IS NOT NULL, owner, sum(size)
        FROM records GROUP BY 1, 2, 3""",
    "INSERT INTO sizes SELECT collection, is_spare, sum(size) FROM shares GROUP BY 1, 2",
)


def bring_up_to_date(database: sqlite3.Connection, where: str) -> None:
    """Call it in a transaction, so that a process which is killed leaves the old format."""
    run = database.execute
    tables = {name for (name,) in run("SELECT name FROM sqlite_master")}
    if tables and run("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise SetupError(f"{where} is another program's database.")
    (version,) = run("PRAGMA user_version").fetchone()
    if tables and version != 1:
        check_version(version, where)
        return
    for statement in _FROM_FORMAT_1 if "records" in tables else ():
        run(statement)
    for subject, definition in _SCHEMA.items():
        kind, _, name = subject.rpartition(" ")
        run(f"CREATE {kind} IF NOT EXISTS {name} {definition}")
    for statement in _SUM_SIZES:
        run(statement)
    run(f"PRAGMA application_id = {_APPLICATION_ID}")
    run(f"PRAGMA user_version = {VERSION}")
