# One job, on a cluster of its own. `trainer` is your image: Ray's, with raypower and this
# checkout's jobs/ and configs/ in its working directory.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: llama
spec:
  entrypoint: python jobs/train_llama.py --config configs/gpu-red.yaml --size 8b --workers 16
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - {name: head, image: trainer}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            securityContext: {runAsUser: 1000, runAsGroup: 100, runAsNonRoot: true}
            containers:
              - name: worker
                image: trainer
                securityContext:
                  allowPrivilegeEscalation: false
                  capabilities: {drop: [ALL]}
                resources:
                  limits: {nvidia.com/gpu: 8, cpu: 64, memory: 512Gi}
                volumeMounts:
                  - {name: keeper, mountPath: /run/raypower, readOnly: true}
            volumes:
              - name: keeper
                hostPath: {path: /run/raypower, type: Directory}
