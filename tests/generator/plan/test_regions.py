"""Region arithmetic against plain sets of variants."""

from hypothesis import given
from hypothesis import strategies as st

from attngen_families import regions

values = st.frozensets(st.integers(0, 3), min_size=1)
boxes = st.fixed_dictionaries(dict.fromkeys("abc", values))
conditions = st.dictionaries(st.sampled_from("abc"), values)


def listed(region):
    return sorted(tuple(map(variant.get, "abc")) for box in region for variant in regions.variants(box))


def meets(point, condition):
    return all(point["abc".index(axis)] in allowed for axis, allowed in condition.items())


@given(boxes, st.lists(conditions, max_size=4))
def test_subtract_leaves_each_other_variant_once(box, removed):
    expected = [point for point in listed([box]) if not any(meets(point, c) for c in removed)]
    region = regions.subtract([box], *removed)
    assert listed(region) == expected
    assert regions.count(region) == len(expected)


@given(boxes, conditions)
def test_select_keeps_what_meets_the_condition(box, condition):
    expected = [point for point in listed([box]) if meets(point, condition)]
    assert listed(regions.select([box], condition)) == expected
    assert regions.overlaps(box, condition) == bool(expected)
    assert regions.lies_within(box, condition) == (expected == listed([box]))


@given(st.lists(boxes, max_size=5))
def test_a_union_has_each_variant_once(parts):
    assert listed(regions.union([box] for box in parts)) == sorted(set(listed(parts)))
