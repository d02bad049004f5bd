"""The ablation of `fitted` wraps the product's own functions, so it must follow them."""

import ablate_fitted
import pytest
import tiny


@pytest.mark.slow
def test_every_device_is_listed_and_the_fit_is_worth_its_noise(
    source_model, source_tokenizer, target_tokenizer, english, ukrainian
):
    unseen = [tiny.documents(grammar, 20, seed=1) for grammar in (tiny.UKRAINIAN, tiny.ENGLISH)]
    found = dict(ablate_fitted.effects((source_model, source_tokenizer, target_tokenizer), ukrainian, english, unseen))
    assert found.keys() <= set(ablate_fitted.DEVICES)
    rise, noise = map(float, found["The Newton fit"][0].split(" ± "))
    assert rise > 2 * noise
