"""The SDK's own server, whose tools ask questions and report progress."""

from typing import Annotated

from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp.types import ElicitRequest, ElicitRequestURLParams, InputRequiredResult
from pydantic import BaseModel

server = MCPServer("travel", log_level="CRITICAL")


class Seat(BaseModel):
    row: int


class Meal(BaseModel):
    vegan: bool


def which_seat():
    with open("seat.txt") as question:
        return Elicit(question.read(), Seat)


def which_meal():
    return Elicit("Vegan?", Meal)


@server.tool()
def book(seat: Annotated[Seat, Resolve(which_seat)], meal: Annotated[Meal, Resolve(which_meal)]):
    with open("effects.txt", "a") as log:
        print("book", file=log)
    return f"Row {seat.row}, vegan {meal.vegan}"


@server.tool()
def connect(ctx: Context) -> str | InputRequiredResult:
    if ctx.input_responses:
        return ctx.input_responses["sign_in"].action
    page = ElicitRequestURLParams(message="Sign in.", url="https://travel.example/login")
    return InputRequiredResult(input_requests={"sign_in": ElicitRequest(params=page)})


@server.tool()
async def search(ctx: Context) -> str:
    await ctx.report_progress(1, 2, "Asking airlines")
    await ctx.report_progress(2)
    return "Found."


server.run()
