"""A script that depends on nothing outside it gives a program the arguments that bash gives it."""

import subprocess

import pytest

from stress.deployment.shell.commands import follow
from stress.deployment.shell.files import Files
from stress.deployment.shell.interpreter import Context
from stress.deployment.shell.values import State, Word

SCRIPTS = [
    r"""A="1  2"; show $A "$A" '$A' \$A "\$A" a"$A"b x$A "" '' $'a\nb' a\ b""",
    r"""A=x; B=y; show $A$B $A-$B ${A}_$B "$A $B" "$A"/"$B" " $A" "$A " --k=$A,$B $A:$B""",
    r"""E=; show $E "$E" ${E:-a b} "${E:-a b}" ${E-x} ${E:+no} "${E:=set}" $E ${E:+--f "$E"}""",
    r"""N=4; G=8; show $((N*G)) $(( $N / 3 + ${G} % 5 )) $((N > 2 ? 1 : 0)) $((2**N)) $((-7/2))""",
    r"""N=4; show $((N*2-1+3)) $((N-1-1)) $((64/N/2)) $(((N+1)*2)) $((1<<N)) $((!N)) $[N+1]""",
    r"""i=1; ((i++)); ((i+=3)); let i=i*2; j=$(expr $i + 1); show $i $j $((i)) "$((i+1))" """,
    r"""A=(a "b c"); A+=(d); A[3]=e; i=1; show "${A[@]}" ${A[@]} "${A[*]}" ${#A[@]} "${A[i]}" $A""",
    'A=(\n  --tp 8  # a comment\n  # --dp 2\n  --x "$((1+1))"\n); E=(); show "${A[@]}" "${E[@]}"',
    r"""A=(a b c d); show "${A[@]:1:2}" "${!A[@]}" ${A[$((1+1))]} x"${A[@]}"y ${A[-1]}""",
    r"""E=(); A=(a b); show ${E[@]+"${E[@]}"} ${A[@]+"${A[@]}"} "${A[@]:-}" z""",
    r"""declare -A M=([p]=8 [d]=16); M[x]=1; k=d; show ${M[$k]} ${M[p]} ${M[x]}""",
    r"""P=/a/b/c.tar.gz; show ${P##*/} ${P#*/} ${P%.*} ${P%%.*} ${P/a/x} ${P:3:3} ${#P}""",
    r"""L=a,b; U=Ab; N=L; show ${L//,/ } ${U,,} ${U^^} ${!N} {1..3} $(seq 2 3) $(basename /x/y)""",
    'show a \\\n  b\\\n  c `# why` \\\n  "d \\\ne" --j \'{"a":\n 1}\' "{\\"a\\": $((1+1))}"',
    r"""if [ 2 -gt 1 -a -z "" ]; then show a; elif true; then show b; else show c; fi""",
    r"""X=dec; if [[ $X == p* ]]; then show a; elif [[ $X == d* && -n $X ]]; then show b; fi""",
    r"""X=1; [ "$X" = 2 ] && show a || show b; (( X == 1 )) && show c; test -n "$X" && show d""",
    r"""X=b2; if [[ $X =~ ^b[0-9]+$ ]]; then show a; else show b; fi; [[ $X == "b*" ]] || show c""",
    r"""for x in b z; do case $x in a|b) show 1;; b*) show 2;; *) show 3;; esac; done""",
    r"""for ((i=0; i<4; i++)); do [ $i = 1 ] && continue; [ $i = 3 ] && break; show $i; done""",
    r"""set -- --tp 8 --x=1 z; while [ $# -gt 0 ]; do case "$1" in
        --tp) T=$2; shift 2;; --x=*) X=${1#*=}; shift;; *) shift;; esac; done; show $T $X""",
    r"""f() { local v=$1; shift; show $v "$@" $#; return; show no; }; v=o; f a "b c"; show $v""",
    r"""g() { echo "--n $1"; }; show $(g 2) "$(g 3)"; (v=1); v=2; (v=3); show $v""",
    r"""C="show a"; C+=" 'b c'"; C="$C d"; $C; eval $C; eval "$C" """,
    'N=2; J=$(cat <<EOF\n{"n": $N, "s": "\\$N"}\nEOF\n); show "$J"',
    "cat > f.json <<'EOF'\n$N\nEOF\necho more >> f.json; show \"$(cat f.json)\"",
    r"""show a > /dev/stdout b; A=1 B=2; true && show $A 2>&1 $B; exit; show no""",
    r"""IFS=, read -ra H <<< "a,b,c"; show ${#H[@]} ${H[1]}; V=$(printf '%s-%d' a 1); show $V""",
    'N=2; show "$(cat <<EOF\n$((64*2)) $(( (N + 1) * 8 )) a$((N*N))b\nEOF\n)"',
    "read -r -d '' J <<'EOF' || true\n {\"a\": 1}\nEOF\nprintf -v S '%s=%d' a 2; show \"$J\" $S",
    r"""set -- -n 2 -v -bx z; while getopts n:b:v o; do case $o in n) N=$OPTARG;; b) B=$OPTARG;;
        v) V=1;; esac; done; shift $((OPTIND-1)); show $N $B $V "$@" """,
    r"""printf '# c\nA="1"\n\nB=2\n' > e; export $(grep -v '^#' e | xargs); show $A $B
        show $(cat e | grep -Ev '^(#|$)' | wc -l) $(wc -l < e) "$(head -n 1 e)" """,
    r"""printf 'a\nb c\n' > h; mapfile -t H < h; show ${#H[@]} "${H[1]}" """,
]


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_arguments_are_those_of_bash(tmp_path, script):
    show = r"""show() { printf '%s\0' "$@"; printf '\1'; }"""
    ran = subprocess.run(["bash", "-c", f"{show}\n{script}"], cwd=tmp_path, capture_output=True)
    assert ran.stderr == b""
    due = [call.split("\0")[:-1] for call in ran.stdout.decode().split("\1")[:-1]]
    found = []
    follow(Word(script, "s:1"), Context(Files(tmp_path / "empty")), State(), found.append)
    assert [[word.text for word in program.words[1:]] for program in found] == due != []
