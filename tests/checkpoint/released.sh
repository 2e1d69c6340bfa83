#!/bin/sh
# Writes fixtures/released with the program of commit cd58e22: for each line of its `commands`, a run that is stopped
# at step 3, and the metrics of the same run left alone.
#   tests/checkpoint/released.sh PROGRAM
set -eu
here=tests/checkpoint/fixtures/released
while read -r name command; do
    rm -rf "${here:?}/$name"
    # shellcheck disable=SC2086 # a list of words
    "$1" run $command --metrics "$here/$name.jsonl" </dev/null
    # shellcheck disable=SC2086
    "$1" run $command --save "$here/$name" --save-interval 2 --exit-interval 3 </dev/null
done <$here/commands
