"""The report shows tokpack's own messages as a page should."""

import tokpack


def test_a_command_in_a_warning_is_shown_as_code(tmp_path):
    tokpack.TokenStore.from_tokens([range(100), range(1, 100)]).report(tmp_path / "a.html")
    assert "See <code>tokpack filter --similarity 0.8</code>." in (tmp_path / "a.html").read_text()


def test_a_count_of_one_is_in_the_singular(tmp_path):
    tokpack.TokenStore.from_tokens([[5, 6, 7]]).report(tmp_path / "a.html", seq_lens=[4])
    assert ">1 token of padding<" in (tmp_path / "a.html").read_text()
