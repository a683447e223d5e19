# A cluster that many jobs share, under `raypower up`. `trainer` is Ray's image with raypower.
# A pod's Ray labels come from its worker group, so give each rack a group of its own.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: shared
spec:
  enableInTreeAutoscaling: true
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        securityContext: {runAsUser: 1000, fsGroup: 100}
        containers:
          - name: head
            image: trainer
            volumeMounts:
              # The cluster config's state_dir.
              - {name: budgets, mountPath: /mnt/raypower}
        volumes:
          - name: budgets
            persistentVolumeClaim: {claimName: raypower-budgets}
  workerGroupSpecs:
    - groupName: rack-a
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {labels: rack=rack-a}
      template:
        spec:
          nodeSelector: {example.com/rack: a}
          securityContext: {runAsUser: 1000, runAsGroup: 100, runAsNonRoot: true}
          containers:
            - name: worker
              image: trainer
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              resources: {limits: {nvidia.com/gpu: 8, cpu: 64, memory: 512Gi}}
              volumeMounts: [{name: keeper, mountPath: /run/raypower, readOnly: true}]
          volumes: [{name: keeper, hostPath: {path: /run/raypower, type: Directory}}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: raypower-budgets
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
