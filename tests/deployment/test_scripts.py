"""Launch scripts as people keep them, with what is around the command and what they leave open."""

import json

import pytest

from stress.errors import BadInput
from tests.deployment.initialising import SGLANG, VLLM, init, init_file

HCA = {"NCCL_IB_HCA": "mlx5_0,mlx5_1"}
DP_16 = f"{VLLM} -dp 16 -dpl 4"
FLAGS = "-ep --all2all-backend deepep_low_latency -dp 16 -dpl 4"
AROUND = {
    "sudo env": f"""export NCCL_DEBUG=INFO; echo '{VLLM} -dp $dp -dpl 4' > in.sh
        nohup sudo -u ops env dp=16 NCCL_IB_HCA=mlx5_0,mlx5_1 bash in.sh""",
    "sudo that keeps one variable": f"""export NCCL_DEBUG=INFO NCCL_IB_HCA=mlx5_0,mlx5_1
        sudo --preserve-env=HOME,NCCL_IB_HCA {DP_16}""",
    "sudo that keeps all": f"""export NCCL_DEBUG=INFO NCCL_IB_HCA=mlx5_0,mlx5_1
        sudo -HEu ops /usr/bin/env -u NCCL_DEBUG {DP_16}""",
    "env -i": f"""export NCCL_DEBUG=INFO
        sudo -E env -i NCCL_IB_HCA=mlx5_0,mlx5_1 {DP_16}""",
    "docker": f"""export NCCL_DEBUG=INFO NCCL_IB_HCA=mlx5_0,mlx5_1
        sudo docker run --rm -it --gpus all -e NCCL_IB_HCA -v /a:/b img:1 {DP_16}""",
    "an image's entry point": f"""docker run -d --ipc host --env=NCCL_IB_HCA=mlx5_0,mlx5_1 \\
        "$REGISTRY/server" deepseek-ai/DeepSeek-V3 {FLAGS}""",
    "a shell in docker": f"""N=16; docker run --env-file net.env --entrypoint /bin/bash img -lc "
        ulimit -l unlimited && L=4
        exec {VLLM} -dp $N -dpl \\$L 2>&1 | tee log" """,
    "sbatch": f"""#!/bin/bash\n#SBATCH -N 4\n#SBATCH --gres=gpu:h200:4
        HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -1)
        export NCCL_IB_HCA=mlx5_0,mlx5_1
        srun --export=ALL,GPUS=4 --container-image=x.sqsh bash -c '
          {VLLM} -dp $((SLURM_NNODES * GPUS)) -dpa '$HEAD' -dpr $((SLURM_NODEID * 4))'""",
    "ssh in a loop": f"""HOSTS=(a b c d)
        for i in "${{!HOSTS[@]}}"; do
          ssh "${{HOSTS[$i]}}" "NCCL_IB_HCA=mlx5_0,mlx5_1 nohup {VLLM} \\
            -dp $((${{#HOSTS[@]}} * 4)) -dpl 4 -dpr $((i * 4)) > log 2>&1 &"
        done; wait""",
    "ssh with plain words": f"ssh -p 22 a env NCCL_IB_HCA=mlx5_0,mlx5_1 {DP_16}",
    "a here-document": f"""export NCCL_IB_HCA=mlx5_0,mlx5_1\nsrun bash <<EOF\n{DP_16}\nEOF""",
    "a script that it writes": f"""cat > /tmp/node.sh <<'EOF'
export NCCL_IB_HCA=$1\n{DP_16}\nEOF\nchmod +x /tmp/node.sh; srun /tmp/node.sh mlx5_0,mlx5_1""",
    "sourced files": f"""HERE="$(cd "$(dirname "${{BASH_SOURCE[0]}}")" && pwd)"
        set -a; source "$HERE/net.env"; set +a; NCCL_DEBUG=INFO; . /opt/venv/bin/activate
        main() {{ local -a args=({FLAGS})
          vllm serve deepseek-ai/DeepSeek-V3 "${{args[@]}}" "$@"; }}
        main "$@" """,
    "a branch for each role": f"""[ $# -ge 1 ] || {{ echo "usage: $0 RANK"; exit 1; }}
        if [ -z "$NCCL_IB_HCA" ]; then export NCCL_IB_HCA=mlx5_0,mlx5_1; fi
        command -v vllm > /dev/null || exit 1
        echo "starting {VLLM} -dp 2"; pkill -f "vllm serve -dp 2" || true
        if [ "$1" -eq 0 ]; then MORE=(-dpl 4 --port 1); else MORE=(--headless -dpl 4); fi
        while true; do {VLLM} -dp 16 "${{MORE[@]}}"; sleep 5; done""",
    "exec": f"""mkdir -p logs && export NCCL_IB_HCA=mlx5_0,mlx5_1
        if [ "${{MODE:-wide}}" = wide ]; then exec {DP_16}; fi; exec {VLLM} -dp 2""",
    "options": f"""set -- --size 16; while (( $# )); do key="$1"
        case $key in --size) N=$2; shift;; esac; shift; done
        env NCCL_IB_HCA=mlx5_0,mlx5_1 {VLLM} "-dp $N" -dpl 4""",
    "a config file": "NCCL_IB_HCA=mlx5_0,mlx5_1 vllm serve --config /etc/c.yaml -dp 16",
    "Windows": f"\ufeffexport NCCL_IB_HCA=mlx5_0,mlx5_1\r\n{VLLM} \\ \r\n -dp 16 -dpl 4 \\",
    "pasted": f"```bash\nexport NCCL_IB_HCA=mlx5_0,mlx5_1\n$ {VLLM}\xa0-dp 16 -dpl 4\n```",
}
CONFIG = """model: deepseek-ai/DeepSeek-V3\ndata-parallel-size: 2\ndata_parallel_size_local: 4
all2all-backend: deepep_low_latency\nenable-expert-parallel: true\nenforce-eager: false"""


@pytest.mark.parametrize("name", AROUND)
def test_what_is_around_the_command(tmp_path, name):
    written = init(tmp_path, AROUND[name], net_env="NCCL_IB_HCA=mlx5_0,mlx5_1\n", c_yaml=CONFIG)
    assert (written.shape, written["backend"], written["env"]) == ((4, 4), "deepep-ll", HCA)
    assert (written["model.preset"], written["workload.cuda_graph"]) == ("deepseek-v3", True)


def test_the_command_itself(tmp_path):
    assert init_file(tmp_path, DP_16).shape == (4, 4)


@pytest.mark.parametrize(
    ("script", "question", "answer"),
    [
        (f"{VLLM} -dp $((NODES * 8))", "1: -dp depends on .NODES.*--env NODES=", "--env NODES=2"),
        (f"G=$(nvidia-smi -L | wc -l)\n{VLLM} -dp $((G * 2))", "2: .*--env G=", "--env G=8"),
        (f"D=8; which x && D=16\n{VLLM} -dp $D", "--env D=", "--env D=16"),
        (f"docker run img sh -c '{VLLM} -dp $D'", "--env D=", "--env D=16"),
        (f"{VLLM} -dp $(nproc)", "--flags '-dp VALUE'", "--flags=-dp=16"),
        (f"{VLLM} -dp ${{1:?size}}", r"depends on \$1.*arguments after --", "-- 16"),
        (f"D=8; [ -f /big ] && D=16\n{VLLM} -dp $D", "--env D=", "--env D=16"),
        (f'case $ROLE in p) A="-dp 8";; *) A="-dp 16";; esac; {VLLM} $A', "ROLE", "--env ROLE=d"),
        (f'[ "$X" = 1 ] && A+=(--enable-dbo); {VLLM} -dp 16 "${{A[@]}}"', "X=", "--env X="),
        (f"{VLLM} -dp 8 &\n{VLLM} -dp 16", "2: launch.sh:2, vllm, 16 ranks", "--pick 2"),
        (f"if [ $R = p ]; then {VLLM} -dp 8; else {VLLM} -dp 16; fi", "--env R=", "--env R=d"),
        ("vllm serve /ckpt/tuned -ep -dp 16", "Give --model-config", "--model-config=glm-5"),
        (
            f"""{VLLM} -dp 16 --eplb-config "{{\\"num_redundant_experts\\": $SPARE}}" """,
            "num_redundant_experts depends on .SPARE",
            "--env SPARE=32",
        ),
    ],
)
def test_what_cannot_be_worked_out_is_asked_for_by_name(tmp_path, script, question, answer):
    with pytest.raises(BadInput, match=question):
        init(tmp_path, script)
    assert not (tmp_path / "out.yaml").exists()
    assert init(tmp_path, script, *answer.split()).shape == (2, 8)


def test_what_was_assumed_or_ignored_is_listed(tmp_path):
    script = f"""NCCL_IB_TC=106
        export NCCL_SOCKET_IFNAME=$(ip route | cut -d' ' -f5)
        {VLLM} -dp ${{DP:-16}} --eplb-step-interval 9 --port $PORT $EXTRA \\
          # --enable-dbo \\
          --enforce-eager"""
    written = init(tmp_path, script)
    for text in ("sets $DP", "depends on $EXTRA", "ranks_per_node = 8"):
        assert written.says("assumed", text)
    for text in (
        "NCCL_IB_TC: it is set, but not exported",
        "--env NCCL_SOCKET_IFNAME=VALUE",
        "--eplb-step-interval at launch.sh:3: there is no --enable-eplb",
        "launch.sh:5: a comment or a missing backslash",
    ):
        assert written.says("ignored", text)
    given = init(tmp_path, script, "--env", "NCCL_SOCKET_IFNAME=bond0", "--env", "DP=32")
    assert (given["env"], given.shape) == ({"NCCL_SOCKET_IFNAME": "bond0"}, (4, 8))


def test_no_secret_is_carried_or_shown(tmp_path):
    (tmp_path / "key").write_text("hunter2")
    (tmp_path / "job").mkdir()
    script = f"""export HF_TOKEN=hunter2 NCCL_API_KEY=hunter2 NCCL_URL=https://a:hunter2@b/
        export NCCL_COPY=x$HF_TOKEN NCCL_FILE=$(cat {tmp_path}/key) NCCL_UP=$(cat ../key)
        {DP_16} --api-key hunter2 --hf-token=hunter2 "--admin-api-key hunter2" """
    written = init(tmp_path / "job", script)
    assert written["env"] == {}
    assert "hunter2" not in json.dumps(written) + (tmp_path / "job/out.yaml").read_text()


def test_text_stays_text(tmp_path):
    value = "a: #b\nfaults: [kill] '\x1b[2J\u2028"
    written = init(tmp_path, f'export NCCL_X="{value}" NCCL_Y=010 NCCL_Z=\n{DP_16}')
    assert written["env"] == {"NCCL_X": value, "NCCL_Y": "010", "NCCL_Z": ""}


def test_nothing_is_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = f"""touch a; X=$(touch b)`touch c`; eval "touch d"; echo x > e; source more.sh
        bash -c 'touch f'; cat <(touch g); Y=$((z[$(touch h)])); {DP_16} --port $(touch i)"""
    assert init(tmp_path, script, more_sh="touch j").shape == (4, 4)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["launch.sh", "more.sh", "out.yaml"]


HOSTILE = {
    "fork bomb": ":(){ :|:& };:",
    "doubling": "A=x; " + "A=$A$A; " * 80,
    "doubling array": "A=(x); " + 'A=("${A[@]}" "${A[@]}"); ' * 80,
    "doubling output": "f0() { echo x; }; "
    + "".join(f"f{n + 1}() {{ f{n}; f{n}; }}; " for n in range(40))
    + "f40",
    "doubling file": "echo x > f; " + "cat f >> f; " * 80,
    "loops": "for a in {1..999999999}; do for b in {1..999999999}; do :; done; done",
    "endless": "while :; do while :; do while :; do :; done; done; done",
    "eval": "A='eval $A'; eval $A",
    "source": "source launch.sh",
    "itself": "bash launch.sh; bash launch.sh",
    "device": "source /dev/zero; A=$(cat /dev/stdin)",
    "numbers": "A=$((9**9**9**9)); B=$((1<<99999999999)); C=$((1/0)); D=D; E=$((D)); F=${A:x:9e9}",
    "brackets": "A=" + "$(" * 20_000,
    "nested": "(" * 20_000 + ":" + ")" * 20_000,
    "here-documents": "cat " + "".join(f"<<{'E' * 60}{n} " for n in range(300)),
    "pattern": f"A={'a' * 500}; B=${{A##{'*a' * 200}b}}; [[ $A =~ (a+)+b ]]",
    "large": "#" * 2**19,
    "bytes": "".join(map(chr, range(256))) * 100,
    "aliases": "kind: x\na0: &a0 [x]\n"
    + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
    "cycle": "kind: &a {<<: *a, b: *a}",
    "deep": "kind: " + "[" * 100_000,
    "references": "args: [x]\nenv:\n- {name: A, value: x}\n"
    + "- {name: A, value: $(A)$(A)}\n" * 80,
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_launch_ends_with_a_message(tmp_path, name):
    with pytest.raises(BadInput, match=r"^launch\.sh"):
        init(tmp_path, HOSTILE[name])


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo hello", "found no command that starts an engine"),
        (f'{VLLM} --served-model-name "a -dp 16', "launch.sh:1: .* not .*shell"),
        (f"{VLLM} -dp lots", "launch.sh:1: -dp: expected a whole number, got 'lots'"),
        (f"{VLLM} -dp 16 --nnodes 3", "16 ranks do not divide among 3 nodes"),
        (f"{VLLM} --config missing.yaml", "the file of --config holds more flags"),
        (f'{VLLM} -sc {{"num_speculative_tokens":1}}', "not JSON once the shell has taken"),
        (f"{SGLANG} --tp 8 --deepep-config '{{\"normal\": 1}}'", "expected JSON with the chunk"),
        (f"{VLLM} -dp 8192", "wrote nothing:\n.*more than the limit of 4096"),
    ],
)
def test_a_launch_that_is_refused(tmp_path, script, message):
    with pytest.raises(BadInput, match=message):
        init(tmp_path, script)


@pytest.mark.parametrize("name", ["launch.sh", "notes.txt"])
def test_no_input_and_no_other_kind_of_file_is_written_over(tmp_path, name):
    with pytest.raises(BadInput, match=name):
        init(tmp_path, DP_16, "--campaign", str(tmp_path / name), notes_txt=DP_16)
    assert (tmp_path / name).read_text() == DP_16
