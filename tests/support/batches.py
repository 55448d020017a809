"""The lines of batch files."""

import json

# Long and hot enough that two of thousands agree only if they share their noise.
SAMPLE = {"temperature": 2, "max_tokens": 12, "ignore_eos": True}


def request(name, url="/v1/completions", **body):
    body = {"prompt": "the\u2028fox", "max_tokens": 4} | body
    return json.dumps(
        {"custom_id": name, "method": "POST", "url": url, "body": body}, ensure_ascii=False
    )


def results_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def texts_in(path):
    """Of the good results, by custom_id."""
    good = (result for result in results_in(path) if not result["error"])
    return {
        result["custom_id"]: tuple(each["text"] for each in result["response"]["body"]["choices"])
        for result in good
    }
