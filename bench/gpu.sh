#!/usr/bin/env bash
# Runs the GPU tests and benchmarks unattended, most valuable first, and writes logs and JSON to OUTPUT_DIRECTORY.
#
#     bench/gpu.sh OUTPUT_DIRECTORY [STAGE...]
#
# A stage is one job, or several joined by "+". The jobs of a stage compile in parallel and are then timed one at a
# time. A job that fails, or exceeds $JOB_TIMEOUT seconds, stops no other. status.txt has each job's exit status.
#
# Nothing is downloaded. `run`, `scores`, `reproduce` and `recipes` need ViT-Tiny's weights in the Hugging Face cache;
# all but `scores` need their data sets under $FASTJIG_DATA, and evaluate on $NEAR and $FAR (names or paths).
# `loading` and `prediction` read JPEGs from $JPEG_DIRECTORIES. `domains` needs DINOv2-Small, and photo sets in $DOMAINS.
# $TRAIN_FLAGS and $THROUGHPUT_FLAGS are added to those commands.
set -uo pipefail
# Further jobs, run only when named: methods tune prediction reproduce domains recipes
default_stages=(tests+jigsaw+unfused run table7+pipelines permute loading scores blocks)

output_directory=$(realpath -m "${1:?name a directory for the results}")
shift
mkdir -p "$output_directory"
cd "$(dirname "$0")/.." || exit
export PYTHONPATH="$PWD:$PWD/kernels:$PWD/pipelines${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
export output_directory NEAR=${NEAR:-cifar10} FAR=${FAR:-textures places365} TRAIN_FLAGS THROUGHPUT_FLAGS

# shellcheck disable=SC2086  # the variables hold several words
run_job() {
  local json=(--json "$output_directory/$1-cuda.json") runs=$output_directory/runs
  local throughput=(python bench/throughput.py --together ${THROUGHPUT_FLAGS:-})
  local train=(accelerate launch fastjig/train.py ${TRAIN_FLAGS:-})
  case $1 in
    tests) OMP_NUM_THREADS=2 python -m pytest -v -n 8 --tb=short --continue-on-collection-errors \
      tests/kernels tests/fastjig/{training/test_step,evaluation/test_half_precision,models/test_network,runtime/test_hardware,runtime/test_sync_batch_norm}.py ;;
    pipelines) python -m pytest -q -n 4 --tb=short tests/pipelines/test_pipelines.py tests/fastjig/training/test_streaming.py ;;
    jigsaw) "${throughput[@]}" --methods jigsaw --stock --profile "${json[@]}" ;;
    unfused) "${throughput[@]}" --methods jigsaw --no-stock --no-fused-blocks --profile "${json[@]}" ;;
    methods) "${throughput[@]}" --methods baseline vos cnc tagfog --no-stock --profile "${json[@]}" ;;
    table7) "${throughput[@]}" --stock --profile --json "$output_directory/throughput-cuda.json" ;;
    run) time "${train[@]}" --method jigsaw --data cifar100 --ood $NEAR $FAR --out "$runs/cifar100-jigsaw-zeros" ;;
    permute) python bench/permute.py --no-compile "${json[@]}" ;;
    loading) python bench/loading.py ${JPEG_DIRECTORIES:?} "${json[@]}" ;;
    prediction) python bench/prediction.py ${JPEG_DIRECTORIES%% *} "${json[@]}" ;;
    scores | blocks) python "bench/$1.py" "${json[@]}" ;;
    tune) python bench/tune_blocks.py "${json[@]}" ;;
    reproduce)
      for method in jigsaw baseline; do
        for head_init in zeros random; do
          "${train[@]}" --method $method --head-init $head_init --data cifar100 --ood $NEAR $FAR \
            --out "$runs/cifar100-$method-$head_init"
        done
      done
      "${train[@]}" --method jigsaw --data mnist --out "$runs/mnist-jigsaw" ;;
    domains) python bench/domains.py "${DOMAINS:?}" --seeds 0 1 2 --altered "${json[@]}" ;;
    recipes) python bench/recipes.py --data cifar100 --near $NEAR --far $FAR --out "$runs" "${json[@]}" ;;
    *) echo "unknown job: $1" >&2 && return 2 ;;
  esac
}
export -f run_job

# Each job starts with a shared lock, which timing.wait_for_exclusive_access converts to an exclusive one.
exit_status=0
(($#)) || set -- "${default_stages[@]}"
for stage; do
  pids=()
  for job in ${stage//+/ }; do
    exec {descriptor}>"$output_directory/.lock"
    flock --shared "$descriptor"
    (
      BENCH_LOCK_DESCRIPTOR=$descriptor timeout "${JOB_TIMEOUT:-1800}" bash -c 'run_job "$0"' "$job" \
        >"$output_directory/$job.log" 2>&1
      job_status=$?
      flock --unlock "$descriptor"
      echo "$job: exit status $job_status after $SECONDS s in total" | tee -a "$output_directory/status.txt"
      exit $job_status
    ) &
    pids+=($!)
    exec {descriptor}>&-
  done
  for pid in "${pids[@]}"; do wait "$pid" || exit_status=1; done
done
exit $exit_status
