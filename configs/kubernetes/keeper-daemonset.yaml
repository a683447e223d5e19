# The one privileged part. Build its image from configs/keeper/Dockerfile.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: raypower-keeper
  namespace: kube-system
spec:
  selector:
    matchLabels: {app: raypower-keeper}
  template:
    metadata:
      labels: {app: raypower-keeper}
    spec:
      # To see the workers exit.
      hostPID: true
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      runtimeClassName: nvidia
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      containers:
        - name: keeper
          image: raypower-keeper
          # 100 is the group of the `ray` user in Ray's images.
          args: [--group, "100"]
          securityContext: {privileged: true}
          resources:
            requests: {cpu: 20m, memory: 64Mi}
            limits: {memory: 256Mi}
          volumeMounts:
            - {name: socket, mountPath: /run/raypower}
            - {name: journal, mountPath: /var/lib/raypower}
      volumes:
        - name: socket
          hostPath: {path: /run/raypower, type: DirectoryOrCreate}
        - name: journal
          hostPath: {path: /var/lib/raypower, type: DirectoryOrCreate}
