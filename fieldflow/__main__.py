from fieldflow.cli import app

app(prog_name="fieldflow")
