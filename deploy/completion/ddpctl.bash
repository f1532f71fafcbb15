_ddpctl() { mapfile -t COMPREPLY < <(ddpctl --complete "${COMP_WORDS[@]:1:COMP_CWORD}"); }
complete -o default -F _ddpctl ddpctl
