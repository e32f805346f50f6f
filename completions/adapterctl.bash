# Made by `adapterctl completions bash`.
_adapterctl() {
  local word=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD-1]} words='' paths='' line
  # bash splits --flag=value at the equals sign.
  [[ $previous == = ]] && previous=${COMP_WORDS[COMP_CWORD-2]}
  [[ $word == = ]] && word=''
  if ((COMP_CWORD == 1)); then
    words='merge inspect check diff extract remap-keys split-vit load-prefix combine resize completions --help --version'
  else
    case ${COMP_WORDS[1]} in
      merge)
        case $previous in
          -o|--output) paths=1 ;;
          --base) paths=1 ;;
          --quantize) words='nf4 int8 fp8 same q8_0 q5_1 q5_0 q4_1 q4_0 q6_k q5_k_m q5_k_s q4_k_m q4_k_s q3_k_l q3_k_m q3_k_s q2_k' ;;
          --modelfile) paths=1 ;;
          --as-quantized) words='nf4 fp4 int8' ;;
          --tokenizer) paths=1 ;;
          --labels) words='' ;;
          --engine) words='auto stream model' ;;
          --dtype) words='bfloat16 float16 float32' ;;
          --rounding) words='auto nearest stochastic' ;;
          --seed) words='' ;;
          --max-shard-size) words='' ;;
          --device) words='' ;;
          --revision) words='' ;;
          --adapter-name) words='' ;;
          --config) paths=1 ;;
          --checkpoint) words='' ;;
          --alpha) words='' ;;
          --ignore-field) words='' ;;
          --scale) words='' ;;
          --family) words='' ;;
          --component) words='' ;;
          --include) words='' ;;
          --exclude) words='' ;;
          --layers) words='' ;;
          -j|--jobs) words='' ;;
          --allow) words='' ;;
          --report) paths=1 ;;
          *) if [[ $word == -* ]]; then words='-o --output --base --quantize --modelfile --as-quantized --tokenizer --labels --again --no-cache --residual-base --engine --trust-remote-code --dtype --rounding --seed --max-shard-size --device --revision --adapter-name --config --checkpoint --alpha --ignore-field --scale --family --component --include --exclude --layers -j --jobs -f --force -n --dry-run --allow --json --report -q --quiet --no-distributed -h --help'
             else paths=1; fi ;;
        esac ;;
      inspect)
        case $previous in
          --base) paths=1 ;;
          --revision) words='' ;;
          --adapter-name) words='' ;;
          --config) paths=1 ;;
          --checkpoint) words='' ;;
          --alpha) words='' ;;
          --ignore-field) words='' ;;
          --scale) words='' ;;
          --family) words='' ;;
          --component) words='' ;;
          --report) paths=1 ;;
          *) if [[ $word == -* ]]; then words='--base --keys --stats --revision --adapter-name --config --checkpoint --alpha --ignore-field --scale --family --component --json --report -q --quiet --no-distributed -h --help'
             else paths=1; fi ;;
        esac ;;
      check)
        case $previous in
          --base) paths=1 ;;
          --merged) paths=1 ;;
          --prompts) paths=1 ;;
          --max-loss) words='' ;;
          --device) words='' ;;
          --for) words='peft vllm sglang llama.cpp mlx diffusers comfy' ;;
          --allow) words='' ;;
          -j|--jobs) words='' ;;
          --revision) words='' ;;
          --adapter-name) words='' ;;
          --config) paths=1 ;;
          --checkpoint) words='' ;;
          --alpha) words='' ;;
          --ignore-field) words='' ;;
          --scale) words='' ;;
          --family) words='' ;;
          --component) words='' ;;
          --include) words='' ;;
          --exclude) words='' ;;
          --layers) words='' ;;
          --report) paths=1 ;;
          *) if [[ $word == -* ]]; then words='--base --merged --run --prompts --max-loss --device --trust-remote-code --residual-base --for --allow --strict --headers-only -j --jobs --revision --adapter-name --config --checkpoint --alpha --ignore-field --scale --family --component --include --exclude --layers --json --report -q --quiet --no-distributed -h --help'
             else paths=1; fi ;;
        esac ;;
      diff)
        case $previous in
          --atol) words='' ;;
          --rtol) words='' ;;
          -j|--jobs) words='' ;;
          --revision) words='' ;;
          --adapter-name) words='' ;;
          --config) paths=1 ;;
          --checkpoint) words='' ;;
          --alpha) words='' ;;
          --ignore-field) words='' ;;
          --scale) words='' ;;
          --family) words='' ;;
          --component) words='' ;;
          --include) words='' ;;
          --exclude) words='' ;;
          --layers) words='' ;;
          --report) paths=1 ;;
          *) if [[ $word == -* ]]; then words='--atol --rtol -j --jobs --revision --adapter-name --config --checkpoint --alpha --ignore-field --scale --family --component --include --exclude --layers --json --report -q --quiet --no-distributed -h --help'
             else paths=1; fi ;;
        esac ;;
      extract)
        case $previous in
          -o|--output) paths=1 ;;
          --tag) words='' ;;
          --bias) words='none all lora_only' ;;
          --base-out) paths=1 ;;
          --base) paths=1 ;;
          --embeddings) words='auto lora whole' ;;
          --to) words='peft diffusers comfy kohya mlx' ;;
          --max-shard-size) words='' ;;
          --revision) words='' ;;
          --adapter-name) words='' ;;
          --config) paths=1 ;;
          --checkpoint) words='' ;;
          --alpha) words='' ;;
          --ignore-field) words='' ;;
          --scale) words='' ;;
          --family) words='' ;;
          --component) words='' ;;
          --include) words='' ;;
          --exclude) words='' ;;
          --layers) words='' ;;
          -j|--jobs) words='' ;;
          --allow) words='' ;;
          --rank) words='' ;;
          --keep) words='' ;;
          --dtype) words='bfloat16 float16 float32' ;;
          --report) paths=1 ;;
          *) if [[ $word == -* ]]; then words='-o --output --tag --bias --base-out --base --embeddings --to --factors-only --max-shard-size --revision --adapter-name --config --checkpoint --alpha --ignore-field --scale --family --component --include --exclude --layers -j --jobs -f --force -n --dry-run --allow --rank --keep --dtype --json --report -q --quiet --no-distributed -h --help'
             else paths=1; fi ;;
        esac ;;
      remap-keys)
        case $previous in
          -o|--output) paths=1 ;;
          --base) paths=1 ;;
          --to) words='peft diffusers comfy kohya mlx gguf' ;;
          --experts) words='fused per-expert' ;;
          --peft-version) words='' ;;
          --strip-prefix) words='' ;;
          --add-prefix) words='' ;;
          --rename) words='' ;;
          --rules) paths=1 ;;
          --set-header) words='' ;;
          --drop-header) words='' ;;
          --dtype) words='bfloat16 float16 float32' ;;
          --max-shard-size) words='' ;;
          --revision) words='' ;;
          --adapter-name) words='' ;;
          --config) paths=1 ;;
          --checkpoint) words='' ;;
          --alpha) words='' ;;
          --ignore-field) words='' ;;
          --scale) words='' ;;
          --family) words='' ;;
          --component) words='' ;;
          --include) words='' ;;
          --exclude) words='' ;;
          --layers) words='' ;;
          -j|--jobs) words='' ;;
          --allow) words='' ;;
          --report) paths=1 ;;
          *) if [[ $word == -* ]]; then words='-o --output --base --to --fold-scale --drop-frozen --experts --peft-version --strip-prefix --add-prefix --rename --rules --unwrap --wrap --set-header --drop-header --dtype --max-shard-size --revision --adapter-name --config --checkpoint --alpha --ignore-field --scale --family --component --include --exclude --layers -j --jobs -f --force -n --dry-run --allow --json --report -q --quiet --no-distributed -h --help'
             else paths=1; fi ;;
        esac ;;
      split-vit)
        case $previous in
          -o|--output) paths=1 ;;
          --vision-prefix) words='' ;;
          --aligner-prefix) words='' ;;
          --base) paths=1 ;;
          --tag) words='' ;;
          --dtype) words='bfloat16 float16 float32' ;;
          --max-shard-size) words='' ;;
          --revision) words='' ;;
          --adapter-name) words='' ;;
          --config) paths=1 ;;
          --checkpoint) words='' ;;
          --alpha) words='' ;;
          --ignore-field) words='' ;;
          --scale) words='' ;;
          --family) words='' ;;
          --component) words='' ;;
          --include) words='' ;;
          --exclude) words='' ;;
          --layers) words='' ;;
          -j|--jobs) words='' ;;
          --allow) words='' ;;
          --report) paths=1 ;;
          *) if [[ $word == -* ]]; then words='-o --output --join --vision-prefix --aligner-prefix --base --tag --dtype --max-shard-size --revision --adapter-name --config --checkpoint --alpha --ignore-field --scale --family --component --include --exclude --layers -j --jobs -f --force -n --dry-run --allow --json --report -q --quiet --no-distributed -h --help'
             else paths=1; fi ;;
        esac ;;
      load-prefix)
        case $previous in
          -o|--output) paths=1 ;;
          --base) paths=1 ;;
          --checkpoint) words='' ;;
          --to) words='model peft' ;;
          --prompt) words='' ;;
          --max-new-tokens) words='' ;;
          --dtype) words='bfloat16 float16 float32' ;;
          --max-shard-size) words='' ;;
          --device) words='' ;;
          --revision) words='' ;;
          --adapter-name) words='' ;;
          --config) paths=1 ;;
          --include) words='' ;;
          --exclude) words='' ;;
          --layers) words='' ;;
          -j|--jobs) words='' ;;
          --allow) words='' ;;
          --report) paths=1 ;;
          *) if [[ $word == -* ]]; then words='-o --output --base --checkpoint --to --fold-projection --prompt --max-new-tokens --dtype --trust-remote-code --max-shard-size --device --revision --adapter-name --config --include --exclude --layers -j --jobs -f --force -n --dry-run --allow --json --report -q --quiet --no-distributed -h --help'
             else paths=1; fi ;;
        esac ;;
      combine)
        case $previous in
          -o|--output) paths=1 ;;
          --method) words='sum mean ties dare' ;;
          --last) words='' ;;
          --density) words='' ;;
          --seed) words='' ;;
          --revision) words='' ;;
          --adapter-name) words='' ;;
          --config) paths=1 ;;
          --checkpoint) words='' ;;
          --alpha) words='' ;;
          --ignore-field) words='' ;;
          --scale) words='' ;;
          --family) words='' ;;
          --component) words='' ;;
          --include) words='' ;;
          --exclude) words='' ;;
          --layers) words='' ;;
          -j|--jobs) words='' ;;
          --allow) words='' ;;
          --rank) words='' ;;
          --keep) words='' ;;
          --dtype) words='bfloat16 float16 float32' ;;
          --to) words='peft diffusers comfy kohya mlx' ;;
          --report) paths=1 ;;
          *) if [[ $word == -* ]]; then words='-o --output --method --last --density --seed --revision --adapter-name --config --checkpoint --alpha --ignore-field --scale --family --component --include --exclude --layers -j --jobs -f --force -n --dry-run --allow --rank --keep --dtype --to --json --report -q --quiet --no-distributed -h --help'
             else paths=1; fi ;;
        esac ;;
      resize)
        case $previous in
          -o|--output) paths=1 ;;
          --revision) words='' ;;
          --adapter-name) words='' ;;
          --config) paths=1 ;;
          --checkpoint) words='' ;;
          --alpha) words='' ;;
          --ignore-field) words='' ;;
          --scale) words='' ;;
          --family) words='' ;;
          --component) words='' ;;
          --include) words='' ;;
          --exclude) words='' ;;
          --layers) words='' ;;
          -j|--jobs) words='' ;;
          --allow) words='' ;;
          --rank) words='' ;;
          --keep) words='' ;;
          --dtype) words='bfloat16 float16 float32' ;;
          --to) words='peft diffusers comfy kohya mlx' ;;
          --report) paths=1 ;;
          *) if [[ $word == -* ]]; then words='-o --output --revision --adapter-name --config --checkpoint --alpha --ignore-field --scale --family --component --include --exclude --layers -j --jobs -f --force -n --dry-run --allow --rank --keep --dtype --to --json --report -q --quiet --no-distributed -h --help'
             else paths=1; fi ;;
        esac ;;
      completions)
        case $previous in
          --report) paths=1 ;;
          *) if [[ $word == -* ]]; then words='--json --report -q --quiet --no-distributed -h --help'
             else words='bash zsh fish'; fi ;;
        esac ;;
    esac
  fi
  COMPREPLY=()
  [[ -n $paths ]] && compopt -o filenames 2>/dev/null
  while IFS= read -r line; do COMPREPLY+=("$line"); done < <(
    if [[ -n $paths ]]; then compgen -f -- "$word"; else compgen -W "$words" -- "$word"; fi
  )
}
complete -F _adapterctl adapterctl
