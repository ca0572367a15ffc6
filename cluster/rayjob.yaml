# A KubeRay RayJob for 2 hosts of 8 GPUs with RDMA.
# Checked against the RayJob and Kubernetes schemas. NOT RUN on a cluster.
# Each line marked CHANGE depends on the site.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: epstress
spec:
  # The cluster is deleted when the job ends, so the results must go to a store.
  entrypoint: >-
    epstress run two-hosts-rdma --out s3://CHANGE-bucket/epstress
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  activeDeadlineSeconds: 3600
  # A second try would hide the failure that this job is there to find.
  backoffLimit: 0
  rayClusterSpec:
    # The image's Ray. KubeRay goes by this to choose its health probes.
    rayVersion: "2.61.0" # CHANGE
    headGroupSpec:
      # The head runs the driver and no ranks.
      rayStartParams: {num-cpus: "0", num-gpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: ray-head
              image: registry.example/serving-epstress:candidate # CHANGE
              # Only the driver writes results, so only the head needs the store's credentials:
              # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION, and maybe AWS_ENDPOINT_URL.
              envFrom:
                - secretRef: {name: epstress-store} # CHANGE
              env:
                - {name: NVIDIA_VISIBLE_DEVICES, value: void}
                - {name: RAY_USAGE_STATS_REPORT_URL, value: disabled}
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {num-gpus: "8"}
        template:
          metadata:
            labels: {app.kubernetes.io/name: epstress-worker}
          spec:
            # Linux shows an RDMA device's counters only in that device's own network namespace,
            # and with no counters the transport cannot be proved. With SR-IOV and rdma-cni in
            # exclusive mode, use the serving pods' network attachments in place of these two lines.
            hostNetwork: true
            dnsPolicy: ClusterFirstWithHostNet
            affinity:
              podAntiAffinity:
                requiredDuringSchedulingIgnoredDuringExecution:
                  - topologyKey: kubernetes.io/hostname
                    labelSelector:
                      matchLabels: {app.kubernetes.io/name: epstress-worker}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: registry.example/serving-epstress:candidate # CHANGE
                securityContext:
                  # RDMA pins more memory than a container's memlock limit allows.
                  capabilities: {add: [IPC_LOCK]}
                env:
                  # A culprit is given by this name, which is the one to drain.
                  - name: EPSTRESS_KUBERNETES_NODE
                    valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
                  - {name: EP_JIT_CACHE_DIR, value: /cache/deep_ep}
                  - {name: TRITON_CACHE_DIR, value: /cache/triton}
                  - {name: CUDA_CACHE_PATH, value: /cache/cuda}
                resources:
                  requests: {cpu: "32", memory: 256Gi}
                  limits:
                    memory: 256Gi
                    nvidia.com/gpu: "8"
                    rdma/rdma_shared_device_a: "1" # CHANGE
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}
                  - {name: jit-cache, mountPath: /cache}
            volumes:
              - name: shm
                emptyDir: {medium: Memory, sizeLimit: 64Gi}
              # Outlives the pod, so that kernels are compiled once for each host.
              - name: jit-cache
                hostPath: {path: /var/cache/epstress, type: DirectoryOrCreate} # CHANGE
