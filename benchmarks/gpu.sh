#!/usr/bin/env bash
# Runs all that needs a GPU: the tests that skip without one, then the benchmarks. Arguments go to `samebits bench`.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH=src${PYTHONPATH:+:$PYTHONPATH}

"$python" -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "PyTorch sees no CUDA GPU.")'
"$python" -m pytest -q -m gpu -n "${WORKERS:-8}"
"$python" benchmarks/recording.py --csv benchmarks/results/recording.csv
"$python" benchmarks/auditing.py > benchmarks/results/auditing.csv
"$python" benchmarks/distributed.py --gpu > benchmarks/results/distributed_gpu.csv
"$python" benchmarks/sweep.py --csv benchmarks/results/sweep.csv --seconds 500
"$python" benchmarks/models.py --csv benchmarks/results/models.csv
"$python" benchmarks/first_step.py --jobs 5 > benchmarks/results/first_step.csv || [ $? = 1 ]  # a miss is in the file
"$python" benchmarks/cross_entropy.py > benchmarks/results/cross_entropy.csv
"$python" benchmarks/recurrent.py > benchmarks/results/recurrent.csv
"$python" -m tests.endurance.stress > benchmarks/results/stress.csv
"$python" -m tests.endurance.sanitize --workers 6 > benchmarks/results/sanitize.csv
# A missed target exits with 1, and must not cost the other area its run.
"$python" -m samebits bench --area ordinary --csv benchmarks/results/ordinary.csv || [[ $? == 1 ]]
"$python" -m samebits bench --area batches --csv benchmarks/results/batches.csv || [[ $? == 1 ]]
OMP_NUM_THREADS=1 "$python" -m samebits bench --area hardware --profile --csv benchmarks/results/hardware.csv || [[ $? == 1 ]]
"$python" -m samebits bench --area={sums,sparse,coverage,language} --csv "${CSV:-benchmarks/results/ops.csv}" "$@"
