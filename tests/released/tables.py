"""Keeps a database's rows as JSON lines, and puts them back."""

import json

import oracledb
import psycopg

SUFFIXES = "", "_KEYS", "_COMMITS", "_LOGS"
_BINARY_IN_ORACLE = "RECORD_JSON", "COMMIT_JSON", "NOTICE_JSON"


def _connect(database):
    login = database.login()
    if database.type == "oracle":
        return oracledb.connect(**login)
    connection = psycopg.connect(login["dsn"], password=login["password"])
    connection.adapters.register_loader("json", psycopg.types.string.TextLoader)
    return connection


def dump(site):
    lines = []
    options = {"fetch_lobs": False} if site.database.type == "oracle" else {}
    with _connect(site.database) as connection, connection.cursor() as cursor:
        for suffix in SUFFIXES:
            cursor.execute(f"SELECT * FROM {site.table}{suffix}", **options)
            names = [column[0].upper() for column in cursor.description]
            for row in cursor.fetchall():
                values = {
                    name: value.decode() if isinstance(value, bytes) else value
                    for name, value in zip(names, row, strict=True)
                    if value is not None
                }
                lines.append(json.dumps([suffix, values]) + "\n")
    return "".join(lines)


def load(site, ddl, rows):
    is_oracle = site.database.type == "oracle"
    with _connect(site.database) as connection, connection.cursor() as cursor:
        for statement in ddl.replace("{T}", site.table).split(";\n")[:-1]:
            cursor.execute(statement)
        for suffix, row in map(json.loads, rows.splitlines()):
            marks = [f":{position}" if is_oracle else "%s" for position in range(1, len(row) + 1)]
            values = [each.encode() if is_oracle and name in _BINARY_IN_ORACLE else each for name, each in row.items()]
            cursor.execute(f"INSERT INTO {site.table}{suffix} ({', '.join(row)}) VALUES ({', '.join(marks)})", values)
        connection.commit()
