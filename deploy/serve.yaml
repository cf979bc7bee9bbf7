# serve run deploy/serve.yaml
proxy_location: Disabled
applications:
  - name: moeserve
    import_path: moeserve.cluster.application:build
    # The settings of `moeserve serve`, by their Python names. Changing one restarts the routers.
    args:
      model: ibm-granite/granite-3.1-1b-a400m-instruct
      host: 127.0.0.1
      port: 50051
    deployments:
      - name: Router
        # These two change while the service runs: edit, then `serve deploy deploy/serve.yaml`.
        num_replicas: 1
        user_config:
          shards: 2
