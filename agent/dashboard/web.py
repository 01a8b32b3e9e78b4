"""The HTTP side: one static page, and the JSON that it reads and posts."""

import io
from datetime import timedelta
from typing import Any

from flask import Flask, Response, abort, g, jsonify, request, send_file, session
from pydantic import ValidationError
from werkzeug.exceptions import HTTPException
from werkzeug.utils import secure_filename

from agent.config.strict import explain
from agent.dashboard.access import HEADERS, Logins, is_from_another_site, is_local
from agent.dashboard.listener import Listener
from agent.dashboard.views import NoSuchCase, Views
from agent.dashboard.worklist import SHELVES, worklist
from agent.errors import UserError
from agent.export.formats import FORMATS
from agent.messages.schema import LEUKOCYTES
from agent.messages.wording import FLAGS, REASONS
from agent.models.classes import PARENTS, REPORTED
from agent.store.database import Database

OPEN_TO_ALL = ("page", "static", "log_in")
NUMBER = "<int(max=1000000000000):number>"
WORDING = {
    "flags": FLAGS,
    "reasons": REASONS,
    "classes": REPORTED,
    "leukocytes": LEUKOCYTES,
    "parents": PARENTS,
}


def create_app(database: Database, listener: Listener, *, exposed: bool, tls: bool) -> Flask:
    """An `exposed` dashboard asks for a login even after the last one has been removed."""
    app = Flask(__name__)
    app.json.sort_keys = False  # type: ignore[attr-defined]
    app.config.update(
        SECRET_KEY=database.value("SELECT secret FROM identity"),
        SESSION_COOKIE_NAME=database.value("SELECT client_id FROM identity"),
        SESSION_COOKIE_SAMESITE="Strict",
        SESSION_COOKIE_SECURE=tls,
        PERMANENT_SESSION_LIFETIME=timedelta(hours=12),
        MAX_CONTENT_LENGTH=500_000,
    )
    _guard(app, Logins(database), exposed)
    _explain_errors(app)
    views = Views(database)

    def live(content: dict[str, Any]) -> Response:
        """The page asks every second, and gets a body only when something has changed."""
        response = jsonify(content | {"broker": listener.broker, "problem": listener.problem})
        response.add_etag()
        response.make_conditional(request)
        return response

    @app.get("/")
    def page() -> Response:
        return app.send_static_file("index.html")

    @app.get("/api/session")
    def who() -> Response:
        return jsonify(user=g.user, wording=WORDING)

    @app.get("/api/stations")
    def stations() -> Response:
        return live({"stations": views.stations()})

    @app.get(f"/api/loose/{NUMBER}")
    def loose(number: int) -> Response:
        return live(views.loose(number))

    @app.get("/api/cases")
    def cases() -> Response:
        shelf, at = request.args.get("shelf", "todo"), request.args.get("page", 0, int)
        if shelf not in SHELVES or not 0 <= at < 10**9:
            abort(400, "there is no such page of the worklist")
        return live(worklist(database, shelf, request.args.get("search", ""), at))

    @app.get(f"/api/cases/{NUMBER}")
    def case(number: int) -> Response:
        return live(views.case(number))

    @app.post(f"/api/cases/{NUMBER}")
    def change(number: int) -> Response:
        views.request(number, _posted() | ({"reviewer": g.user} if g.user else {}))
        listener.wake()
        return jsonify({})

    @app.get(f"/api/cases/{NUMBER}/<any({', '.join(FORMATS)}):name>")
    def export(number: int, name: str) -> Response:
        record, form = views.record(number), FORMATS[name]
        response = send_file(
            io.BytesIO(b"".join(form.write([record]))),
            form.media_type,
            as_attachment=name != "html",
            download_name=secure_filename(f"case-{record.case.case_id}{form.suffix}"),
        )
        response.headers["Cache-Control"] = "no-store"
        response.headers["Content-Security-Policy"] = (
            "default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'"
        )
        return response

    @app.get("/api/images/<image_id>")
    def image(image_id: str) -> Response:
        jpeg = views.image(image_id) or abort(404, "the image has not arrived")
        forever = {"Cache-Control": "private, max-age=86400, immutable"}
        return Response(jpeg, mimetype="image/jpeg", headers=forever)

    return app


def _posted() -> dict[str, Any]:
    """Only JSON, which a form on another site cannot send."""
    body = request.get_json()
    return body if isinstance(body, dict) else abort(400, "expected a JSON object")


def _guard(app: Flask, logins: Logins, exposed: bool) -> None:
    @app.before_request
    def admit() -> None:
        g.user = None
        if is_from_another_site(request):
            abort(403, "requests from other sites are refused")
        if not exposed and not logins.names():
            if not is_local(request):
                abort(403, "with no logins, the dashboard answers only at a loopback address")
        elif request.endpoint not in OPEN_TO_ALL:
            stamp = logins.stamp(session.get("user", ""))
            if stamp is None or stamp != session.get("stamp"):
                abort(401, "log in first")
            g.user = session["user"]

    @app.after_request
    def protect(response: Response) -> Response:
        for name, value in (HEADERS | {"Cache-Control": "no-store"}).items():
            response.headers.setdefault(name, value)
        return response

    @app.post("/api/login")
    def log_in() -> Response:
        name, password = (
            str(_posted().get(key, "")).encode(errors="replace").decode()
            for key in ("name", "password")
        )
        if not logins.accepts(name, password):
            abort(403, "wrong name or password")
        session.update(user=name, stamp=logins.stamp(name))
        return jsonify({})

    @app.post("/api/logout")
    def log_out() -> Response:
        session.clear()
        return jsonify({})


def _explain_errors(app: Flask) -> None:
    @app.errorhandler(HTTPException)
    def refuse(error: HTTPException) -> tuple[Response, int]:
        return jsonify(error=error.description), error.code or 500

    @app.errorhandler(ValidationError)
    def invalid(error: ValidationError) -> tuple[Response, int]:
        return jsonify(error=explain(error)[:500]), 400

    @app.errorhandler(UserError)
    def fail(error: UserError) -> tuple[Response, int]:
        return jsonify(error=str(error)), 404 if isinstance(error, NoSuchCase) else 409
