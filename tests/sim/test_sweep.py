import pytest

from raypower.sim.sweep import part_from

CLEAN = "cap_w,throughput,draw_w\n400,7050.5,397\n500,8400,494\n700,9650,655\n"


def figures(content):
    part = part_from(content)
    return part.min_w, part.max_w, float(part.curve.speed_at(400)), float(part.curve.draw_at_w(700))


def test_the_curve_goes_through_the_points():
    assert figures(CLEAN.encode()) == pytest.approx((400, 700, 7050.5 / 9650, 655))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        *(CLEAN.replace("9650", "9\xa0650").encode(code) for code in ("cp1252", "utf-8")),
        f"# 電力測定\n{CLEAN}".encode("shift_jis"),
        CLEAN.replace(",", ";").replace(".", ",").encode(),
        b"Sweep \xe9t\xe9,,,\n\nPower (W),note,Tokens/s,Power limit\n655 W,,9650,700\n,,,\n"
        b'397,x,"7,050.5",400\n494,,8400,0.5 kW\n',
    ],
)
def test_a_sweep_as_a_spreadsheet_saves_it_gives_the_same_curve(content):
    assert figures(content) == figures(CLEAN.encode())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("8400", '"8,400"'), "line 3: throughput '8,400' has a comma"),
        (CLEAN.replace("8400", "8,400"), "line 3 has more cells than the header"),
        (CLEAN.replace(",494", ""), "line 3: draw '' should be watts"),
        (CLEAN.replace("9650", "96"), "the throughput falls as the cap rises"),
        (CLEAN.replace("500", "400"), "at least 3 different caps"),
        (CLEAN.replace("500", "#DIV/0!"), "line 3: cap '#DIV/0!' should be watts"),
        (CLEAN.replace("397", "0.397"), "a cap or a draw is too low"),
        ("a,b,c\n", "no line is a header"),
    ],
)
def test_a_bad_sweep_is_refused_with_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        part_from(text.encode())
