"""Drop-ins for other tools' preprocessing scripts. `docs/migrating.md` lists where they differ."""
