"""A recommender behind a small web service, on Flask. Start it with `python examples/web_service.py runs/shop`.

Each route takes a JSON object with the arguments of the model's method of that name, and answers with its `Ranking`:

    POST /recommend   {"user": 42, "k": 5}  or  {"history": ["sku-1", "sku-7"], "explain": true}
    POST /rank        {"user": 42, "items": ["sku-1", "sku-2"]}
    POST /similar     {"item": "sku-1"}

It checks nobody's identity, and a user's reasons show what she clicked. So it listens only on loopback unless you give
`--host`. In production, put it behind your own authentication and run it with a WSGI server:

    gunicorn --threads 4 'web_service:create_app("runs/shop")'
"""

import argparse
import dataclasses
import inspect

import flask

import liftline

MAX_K, MAX_REQUEST_BYTES = 1000, 1 << 20


def create_app(run: str, caps: dict[str, int] | None = None) -> flask.Flask:
    """Return the service for a run's model, with caps on all its lists."""
    model = liftline.recs.load(run).with_rules(caps=caps)
    app = flask.Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = MAX_REQUEST_BYTES

    @app.post("/<any(recommend, rank, similar):name>")
    def answer(name: str) -> flask.typing.ResponseReturnValue:
        method, arguments = getattr(model, name), flask.request.get_json()
        if not isinstance(arguments, dict):
            return {"error": "The body must be a JSON object."}, 400
        try:
            inspect.signature(method).bind(**arguments)
        except TypeError as error:
            return {"error": str(error)}, 400
        if isinstance(k := arguments.get("k"), int) and k > MAX_K:
            return {"error": f"k may be at most {MAX_K}."}, 400
        try:
            return dataclasses.asdict(method(**arguments))
        except liftline.UsageError as error:
            return {"error": str(error)}, 400

    return app


def main() -> None:
    """Serve the model that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", help="a run's folder, or the out of a nightly job")
    parser.add_argument("--cap", action="append", default=[], metavar="COL=N")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    caps = {column: int(most) for column, _, most in (cap.rpartition("=") for cap in options.cap)}
    create_app(options.run, caps).run(options.host, options.port)


if __name__ == "__main__":
    main()
