"""`ferrule check` fails wrong plugins, and raises no false alarm."""

import pytest
from conformance import right_plugins, wrong_plugins
from conformance.judging import first_failure, judge

from ferrule.plugins.calling.access import class_of


def each(quick, others):
    slow = [pytest.param(creator, marks=pytest.mark.slow) for creator in others]
    return pytest.mark.parametrize("creator", [*quick, *slow], ids=lambda creator: creator.name)


@each(wrong_plugins.QUICK, wrong_plugins.WRONG)
def test_a_wrong_plugin_fails(creator):
    failure = first_failure(judge(creator))
    assert failure.startswith("reference")
    assert class_of(creator).words in failure


@each(right_plugins.QUICK, right_plugins.RIGHT)
def test_a_right_plugin_passes(creator):
    (result,) = judge(creator)
    assert first_failure([result]) == ""
    assert result.verdicts["reference"].status == "passed"


def test_an_index_keeps_small_values_and_the_report_says_so():
    (result,) = judge(right_plugins.GatherWithoutExamples)
    assert result.not_varied == ["indices only holds values from 0 to 3"]


def test_refusing_all_but_one_element_is_no_pass():
    (result,) = judge(wrong_plugins.TakesOneElement)
    assert (result.cases, result.verdicts["runs"].status) == (0, "unchecked")
