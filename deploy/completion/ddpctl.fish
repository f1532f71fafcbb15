complete -c ddpctl -a '(ddpctl --complete (commandline -opc)[2..] (commandline -ct))'
