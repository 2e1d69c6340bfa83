#compdef moonshard
# Completion of moonshard for zsh, from $fpath or by `source`. The program gives the words; see
# stdlib/commands/complete.lua.
_moonshard() {
  local -a lines described
  local line program=${(Q)words[1]} result=1
  lines=("${(@f)$(${program/#\~\//$HOME/} --complete "${(@Q)words[2,CURRENT-1]}" "$PREFIX" 2>/dev/null)}")
  for line in "${(@)lines[2,-1]}"; do
    described+=("${${line/$'\t'/:}%:}")
  done
  compset -P 1 '-*='
  (( $#described )) && _describe moonshard described && result=0
  case $lines[1] in
    files) _files && result=0 ;;
    programs) _command_names -e && result=0 ;;
  esac
  return result
}

if [[ $zsh_eval_context[-1] == loadautofunc ]]; then
  _moonshard "$@"
else
  compdef _moonshard moonshard
fi
