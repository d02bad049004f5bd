"""Before the long work: what a run will do, and what it should save and lose."""

from tokengraft.tasks.plan import Plan


def describe_outlook(plan: Plan) -> list[str]:
    if not (plan.forecast and (found := plan.artifact(plan.forecast))):
        return [] if plan.is_decided else ["Mode: it will be chosen once the corpus is read."]

    report, workflow = found.report, plan.inputs.workflow
    mode, trained = workflow.tokenizer.mode, workflow.train.tokens
    trial = report["modes"][mode]
    lines = [f"Mode: {mode}, because {report['reason']}."] if plan.inputs.is_auto else []
    lines.append(
        f"Plan: {mode} the {report['source_size']:,} tokens, to about {trial['vocab_size']:,}; "
        f"initialize with {workflow.init.method}; " + (f"train on {trained:,} tokens." if trained else "no training.")
    )
    expected = f"Expect: about {abs(trial['saved']):.0%} {'fewer' if trial['saved'] >= 0 else 'more'} tokens"
    if (loss := trial["loss"]) is not None:
        expected += (
            f", and roughly {abs(loss):.0%} {'more' if loss >= 0 else 'fewer'} bits per byte with default training"
        )
    lines.append(f"{expected}.")
    return lines + [f"Note: {note}" for note in found.manifest["notes"]]
