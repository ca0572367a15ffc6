# A first run on 2 hosts of 8 GPUs with RDMA:
#   RAY_API_SERVER_ADDRESS=http://HEAD:8265 make accept-cluster OUT=s3://bucket/epstress
.PHONY: accept-cluster

# `ray job submit` exits 0 for a job that was stopped, so the job's own last word decides.
accept-cluster: $(ENVIRONMENT)
	@test -n '$(OUT)' || { echo 'Set OUT to a URI, or to a folder that the head keeps.' >&2; exit 2; }
	$(PYTHON) -m ray.scripts.scripts job submit --working-dir . -- \
		python3 -m cluster.accept --out '$(OUT)' $(ARGS) \
		| awk '{ print; fflush() } /^ACCEPTED/ { accepted = 1 } END { exit !accepted }'
