"""Result folders, and other tools' formats."""
