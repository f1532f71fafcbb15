#compdef ddpctl
compadd -- ${(f)"$(ddpctl --complete "${(@)words[2,CURRENT]}")"} || _files
