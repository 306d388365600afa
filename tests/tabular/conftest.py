from table_fixtures import houses, stored  # noqa: F401
