image: registry.example.com/web:1.0
host: web.example.com
settings: shared
annotations:
