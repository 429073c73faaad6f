"""Result and course directories: writing, loading, migration and locking."""
