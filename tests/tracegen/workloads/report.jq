# Turns each line into a record, and each record into JSON and back.
inputs
| split(" ")
| {words: length, longest: max_by(length), by_size: (group_by(length) | map({(.[0]): length}) | add)}
| tojson
| fromjson
| select(.longest | test("^[a-m].*(ion|ing)"))
| .by_size
| to_entries
| sort_by(.value, .key)
