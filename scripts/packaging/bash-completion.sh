# shellcheck shell=bash
# Completion of moonshard for bash. The program gives the words; see stdlib/commands/complete.lua.
_moonshard() {
    local line=${COMP_LINE:0:COMP_POINT} program=${1/#\~\//$HOME/} words others word
    # COMP_WORDS is also cut at each = and :, as in --hosts a:4.
    # shellcheck disable=SC2162 # a backslash keeps a space in its word
    IFS=$' \t' read -a words <<<"$line"
    [[ $line != *[^\\][[:blank:]] ]] || words+=('')
    COMPREPLY=()
    {
        read -r others
        while IFS=$'\t' read -r word _; do
            COMPREPLY+=("$word")
        done
    } < <("$program" --complete "${words[@]:1}" 2>/dev/null)

    case $others in
    files)
        if ((${#COMPREPLY[@]} == 0)); then
            compopt -o default
        else
            compopt -o filenames
            mapfile -t -O ${#COMPREPLY[@]} COMPREPLY < <(compgen -f -- "$2")
        fi
        ;;
    programs)
        compopt -o default -o filenames
        mapfile -t COMPREPLY < <(compgen -c -- "$2")
        ;;
    esac
}

complete -F _moonshard moonshard
